// SPDX-License-Identifier: GPL-2.0
#include "copy.h"
#include "../map.h"
#include "chunks.h"
#include "slots.h"

static struct rf_slot *slot_at(struct rf_chunk *chunk, u64 address)
{
	return &chunk->slots[rf_chunk_offset(chunk, address) >> chunk->slot_shift];
}

/* In words: as fast as bytes on a CPU with fast strings, and much faster on an emulated one. */
static __always_inline void move(void *to, const void *from, u64 length)
{
	u64 words = length / 8;

	if (RF_CHECKS_MEMORY) {
		memcpy(to, from, length);
		return;
	}
	/* No call, so that the short ways need no stack. */
	if (unlikely(!words)) {
		asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
		return;
	}
	/* The last word overlaps the one before, unless the length is a multiple of 8. */
	__builtin_memcpy(to + length - 8, from + length - 8, 8);
	asm volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(words) : : "memory");
}

static __always_inline void zero(void *to, u64 length)
{
	u64 words = length / 8;

	if (RF_CHECKS_MEMORY) {
		memset(to, 0, length);
		return;
	}
	if (unlikely(!words)) {
		asm volatile("rep stosb" : "+D"(to), "+c"(length) : "a"(0) : "memory");
		return;
	}
	__builtin_memset(to + length - 8, 0, 8);
	asm volatile("rep stosq" : "+D"(to), "+c"(words) : "a"(0ULL) : "memory");
}

static void *pooled_at(const struct rf_chunk *chunk, u64 at)
{
	u64 piece = chunk->pieces[at >> (PAGE_SHIFT + chunk->piece_order)] << PAGE_SHIFT;

	return phys_to_virt(piece + (at & ((PAGE_SIZE << chunk->piece_order) - 1)));
}

enum transfer { TO_DEVICE, TO_CPU, ZEROS_TO_DEVICE, NOTHING };

static __always_inline void pass(void *pooled, void *buffer, u64 length, enum transfer transfer)
{
	if (transfer == TO_DEVICE)
		move(pooled, buffer, length);
	else if (transfer == TO_CPU)
		move(buffer, pooled, length);
	else
		zero(pooled, length);
}

/* `at` is in the chunk, and `done` in the buffer. */
static noinline void pass_in_pieces(struct rf_chunk *chunk, u64 at, u64 done, u64 size,
				    enum transfer transfer)
{
	const struct rf_slot *slot = &chunk->slots[at >> chunk->slot_shift];
	u64 piece = PAGE_SIZE << chunk->piece_order;

	for (u64 length; size; size -= length, at += length, done += length) {
		length = min_t(u64, size, piece - (at & (piece - 1)));
		pass(pooled_at(chunk, at), phys_to_virt(slot->phys + done), length, transfer);
	}
}

/* Returns how many of the bytes are the buffer's. It leaves the others alone. */
static __always_inline u64 copy(struct rf_store *store, struct rf_chunk *chunk, u64 address,
				u64 size, enum transfer transfer)
{
	u64 at = rf_chunk_offset(chunk, address);
	const struct rf_slot *slot = slot_at(chunk, address);
	/* The subtraction wraps for an address ahead of the buffer. */
	u64 done = at % BIT_ULL(chunk->slot_shift) - slot->offset;

	if (unlikely(done >= slot->size))
		return 0;
	size = min_t(u64, size, slot->size - done);
	this_cpu_add(store->counters->bytes_copied, size);
	if (likely(chunk->memory))
		pass(chunk->memory + at, phys_to_virt(slot->phys + done), size, transfer);
	else
		pass_in_pieces(chunk, at, done, size, transfer);
	return size;
}

/*
 * A buffer with contents is copied in any direction, because what the device leaves alone comes back.
 * Of a receive page only synced packets come back, so its slot can keep the device's earlier ones,
 * as the page does when its driver recycles it.
 */
static enum transfer first_transfer(u32 traits, u32 access)
{
	if (!(traits & RF_STARTS_EMPTY))
		return TO_DEVICE;
	return traits & RF_SKIPS_SYNC && access == VIRTIO_IOMMU_MAP_F_WRITE ? NOTHING : ZEROS_TO_DEVICE;
}

static struct rf_slot record_of(u64 phys, u64 size, u32 offset, u32 traits)
{
	bool unmaps_late = traits & RF_STARTS_EMPTY && traits & RF_UNMAPS_LATE;

	return (struct rf_slot) { phys, size, offset, unmaps_late };
}

/* An entry of a list keeps its offset in the page, as it does on an IOMMU. */
static u32 offset_for(const struct rf_map_request *request, u64 phys)
{
	bool is_needed = request->traits & RF_NEEDS_OFFSET &&
			 request->access == VIRTIO_IOMMU_MAP_F_READ;

	return phys & (request->align_mask | (request->is_list || is_needed ? PAGE_SIZE - 1 : 0));
}

u64 rf_copy_map(struct rf_store *store, struct rf_txn *txn, const struct rf_map_request *request,
		const struct rf_segment *segment, u32 traits)
{
	u64 offset = offset_for(request, segment->phys), end = offset + segment->size;
	u64 size = max_t(u64, end, request->align_mask + 1ULL), address;
	unsigned int shift = rf_aligned_slot_shift_for(segment->phys - offset, size);
	enum transfer transfer = first_transfer(traits, request->access);
	struct rf_chunk *chunk;

	address = rf_slot_take(rf_pools_of(store), txn, request,
			       shift > RF_LARGEST_SLOT_SHIFT ? size : BIT_ULL(shift));
	/* Interrupts need not wait for the copy. */
	rf_txn_end(txn);
	if (!address)
		return 0;
	chunk = rf_chunk_at(rf_pools_of(store), address);
	*slot_at(chunk, address) = record_of(segment->phys, segment->size, offset, traits);
	if (traits & RF_READS_PADDING)
		zero(pooled_at(chunk, rf_chunk_offset(chunk, address)), RF_PADDED_BYTES);
	if (transfer != NOTHING)
		copy(store, chunk, address + offset, segment->size, transfer);
	return rf_store_hold(store, address + offset);
}

/* Records the buffer in a slot that has been claimed for it, and makes the first transfer. */
static __always_inline u64 occupy(struct rf_store *store, struct rf_chunk *chunk, unsigned int slot,
				  u64 phys, u64 size, u32 access, u32 traits, bool is_in_one_piece)
{
	enum transfer transfer = first_transfer(traits, access);
	u64 at = (u64)slot << chunk->slot_shift;

	chunk->slots[slot] = record_of(phys, size, 0, traits);
	if (transfer != NOTHING) {
		this_cpu_add(store->counters->bytes_copied, size);
		if (is_in_one_piece)
			pass(chunk->memory + at, phys_to_virt(phys), size, transfer);
		else
			pass_in_pieces(chunk, at, 0, size, transfer);
	}
	return rf_store_hold_plain(store, (chunk->io_page << PAGE_SHIFT) + at, access);
}

/* NULL if the buffer is larger than any slot. */
static __always_inline struct rf_pool *pool_for(struct rf_store *store, u64 phys, u64 size, u32 access)
{
	unsigned int shift = rf_aligned_slot_shift_for(phys, size);

	if (unlikely(shift > RF_LARGEST_SLOT_SHIFT))
		return NULL;
	return rf_pool_of(rf_pools_of(store), rf_own_lane(store->domain->link), access, shift);
}

noinline u64 rf_copy_map_plain(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
			       u64 dma_mask, u32 traits)
{
	struct rf_pool *pool = pool_for(stores[RF_ROLE_POOLS], phys, size, access);
	struct rf_chunk *chunk;
	unsigned int slot;

	chunk = pool ? rf_slot_at_hand(pool, dma_mask >> PAGE_SHIFT, &slot) : NULL;
	if (unlikely(!chunk))
		return rf_map_plain(stores, phys, size, access, dma_mask, traits & ~RF_STARTS_EMPTY);
	return occupy(stores[RF_ROLE_POOLS], chunk, slot, phys, size, access, traits, chunk->memory);
}

/* The usual case of rf_copy_map_plain(), compiled for the traits that the caller knows. */
static __always_inline u64 map_in_latest(struct rf_store *const *stores, u64 phys, u64 size,
					 u32 access, u64 dma_mask, u32 traits, u32 known_traits)
{
	struct rf_pool *pool = pool_for(stores[RF_ROLE_POOLS], phys, size, access);
	struct rf_chunk *chunk = pool ? smp_load_acquire(&pool->latest) : NULL;
	unsigned int slot;

	if (unlikely(!chunk || !chunk->memory || !rf_slot_claim(chunk, dma_mask >> PAGE_SHIFT, &slot)))
		return rf_copy_map_plain(stores, phys, size, access, dma_mask, traits);
	return occupy(stores[RF_ROLE_POOLS], chunk, slot, phys, size, access, known_traits, true);
}

u64 rf_copy_map_sent(struct rf_store *const *stores, u64 phys, u64 size, u32 access, u64 dma_mask,
		     u32 traits)
{
	return map_in_latest(stores, phys, size, VIRTIO_IOMMU_MAP_F_READ, dma_mask, traits, 0);
}

u64 rf_copy_map_received(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
			 u64 dma_mask, u32 traits)
{
	traits |= RF_STARTS_EMPTY;
	return map_in_latest(stores, phys, size, VIRTIO_IOMMU_MAP_F_WRITE, dma_mask, traits, traits);
}

static __always_inline void bring_back(struct rf_store *store, struct rf_chunk *chunk, u64 address)
{
	if (!slot_at(chunk, address)->unmaps_late)
		copy(store, chunk, address, U64_MAX, TO_CPU);
}

/* Frees a slot of a pooled chunk. */
static __always_inline void vacate(struct rf_chunk *chunk, u64 address)
{
	u64 slot = rf_chunk_offset(chunk, address) >> chunk->slot_shift;

	chunk->slots[slot].size = 0;
	rf_slot_free(chunk, slot);
}

/* This is a separate function, so that an unmap without a copy needs no stack. */
static noinline void bring_back_and_vacate(struct rf_store *store, struct rf_chunk *chunk, u64 address)
{
	bring_back(store, chunk, address);
	vacate(chunk, address);
}

void rf_copy_unmap(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size,
		   bool skip_sync)
{
	struct rf_chunk *chunk = rf_chunk_at(rf_pools_of(store), address);

	if (!chunk)
		return;
	if (chunk->access & VIRTIO_IOMMU_MAP_F_WRITE && !skip_sync)
		bring_back(store, chunk, address);
	slot_at(chunk, address)->size = 0;
	rf_slot_give(rf_pools_of(store), txn, chunk, address);
}

void rf_copy_unmap_one(struct rf_store *store, u64 address, u64 size, bool skip_sync)
{
	struct rf_chunk *chunk = rf_chunk_at(rf_pools_of(store), address);

	if (unlikely(!chunk || !rf_chunk_is_pooled(chunk)))
		return rf_store_unmap_in_txn(store, address, size, skip_sync);
	if (chunk->access & VIRTIO_IOMMU_MAP_F_WRITE && !skip_sync)
		return bring_back_and_vacate(store, chunk, address);
	vacate(chunk, address);
}

static noinline void sync_any(struct rf_store *store, struct rf_chunk *chunk, u64 address, u64 size,
			      enum transfer transfer)
{
	/* In place, the bytes beyond the buffer would have reached the other side. */
	if (unlikely(copy(store, chunk, address, size, transfer) < size))
		pr_warn_once("ringfence: a driver syncs bytes that it has not mapped, which bounce cannot copy; give it another policy\n");
}

/* Each received packet comes through here, so the usual case needs no stack. */
void rf_copy_for_cpu(struct rf_store *store, u64 address, u64 size)
{
	struct rf_chunk *chunk = rf_chunk_at(rf_pools_of(store), address);
	const struct rf_slot *slot;
	u64 at, index, done;

	if (unlikely(!chunk || !(chunk->access & VIRTIO_IOMMU_MAP_F_WRITE)))
		return;
	at = rf_chunk_offset(chunk, address);
	index = at >> chunk->slot_shift;
	done = at - (index << chunk->slot_shift);
	slot = &chunk->slots[index];
	if (unlikely(slot->offset || !chunk->memory || size < 8 || size > slot->size ||
		     done > slot->size - size))
		return sync_any(store, chunk, address, size, TO_CPU);
	this_cpu_add(store->counters->bytes_copied, size);
	move(phys_to_virt(slot->phys + done), chunk->memory + at, size);
}

void rf_copy_for_device(struct rf_store *store, u64 address, u64 size)
{
	struct rf_chunk *chunk = rf_chunk_at(rf_pools_of(store), address);

	if (chunk && chunk->access & VIRTIO_IOMMU_MAP_F_READ)
		sync_any(store, chunk, address, size, TO_DEVICE);
}
