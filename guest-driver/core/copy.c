// SPDX-License-Identifier: GPL-2.0
#include "copy.h"

static struct rf_slot *slot_at(struct rf_chunk *chunk, u64 address)
{
	return &chunk->slots[rf_chunk_offset(chunk, address) >> chunk->slot_shift];
}

/* In words: as fast as bytes on a CPU with fast strings, and much faster on an emulated one. */
static void move(void *to, const void *from, u64 length)
{
	u64 words = RF_CHECKS_MEMORY ? 0 : length / 8;

	length -= 8 * words;
	asm volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(words) : : "memory");
	memcpy(to, from, length);
}

static void copy(struct rf_chunk *chunk, u64 address, u64 size, bool to_device)
{
	u64 at = rf_chunk_offset(chunk, address), piece_size = PAGE_SIZE << chunk->piece_order;
	const struct rf_slot *slot = slot_at(chunk, address);
	/* It wraps for an address ahead of the buffer. */
	u64 done = at % BIT_ULL(chunk->slot_shift) - slot->offset;

	size = done < slot->size ? min_t(u64, size, slot->size - done) : 0;
	while (size) {
		u64 piece = chunk->pieces[at >> (PAGE_SHIFT + chunk->piece_order)] << PAGE_SHIFT;
		u64 within = at & (piece_size - 1), length = min_t(u64, size, piece_size - within);
		void *pooled = phys_to_virt(piece + within), *buffer = phys_to_virt(slot->phys + done);

		move(to_device ? pooled : buffer, to_device ? buffer : pooled, length);
		at += length;
		done += length;
		size -= length;
	}
}

u64 rf_copy_map(struct rf_txn *txn, const struct rf_map_request *request,
		const struct rf_segment *segment)
{
	u32 offset = segment->phys & request->align_mask;
	u64 size = max_t(u64, offset + segment->size, request->align_mask + 1ULL);
	u64 address = rf_slot_take(txn, request, size);
	struct rf_chunk *chunk;

	/* Interrupts need not wait for the copy. */
	rf_txn_end(txn);
	if (!address)
		return 0;
	chunk = rf_chunk_at(txn->domain->pools, address);
	*slot_at(chunk, address) = (struct rf_slot) { segment->phys, segment->size, offset };
	/* In any direction: what the device leaves alone is copied back, and must be the buffer's. */
	copy(chunk, address + offset, segment->size, true);
	return address + offset;
}

bool rf_copy_unmap(struct rf_txn *txn, u64 address, bool skip_sync)
{
	struct rf_chunk *chunk = rf_chunk_at(txn->domain->pools, address);

	if (!chunk)
		return false;
	if (!skip_sync && chunk->access & VIRTIO_IOMMU_MAP_F_WRITE)
		copy(chunk, address, U64_MAX, false);
	slot_at(chunk, address)->size = 0;
	rf_slot_give(txn, chunk, address);
	return true;
}

void rf_copy_for_cpu(struct rf_pools *pools, u64 address, u64 size)
{
	struct rf_chunk *chunk = rf_chunk_at(pools, address);

	if (chunk && chunk->access & VIRTIO_IOMMU_MAP_F_WRITE)
		copy(chunk, address, size, false);
}

void rf_copy_for_device(struct rf_pools *pools, u64 address, u64 size)
{
	struct rf_chunk *chunk = rf_chunk_at(pools, address);

	if (chunk && chunk->access & VIRTIO_IOMMU_MAP_F_READ)
		copy(chunk, address, size, true);
}
