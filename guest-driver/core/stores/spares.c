// SPDX-License-Identifier: GPL-2.0
#include "spares.h"
#include "chunks.h"

/* A packet of 64 KiB can need a slot of each size. */
#define SPARES_PER_DIRECTION 8
/* A disk's largest segment fits in a large spare, whatever its offset in the page. */
#define LARGE_BYTES (2 * RF_DISK_SEGMENT_BYTES)
/* Neither kind takes more of the cap, for one direction, than one part in this many. */
#define CAP_SHARE 16

static struct rf_spares *spares_for(struct rf_pools *pools, u64 size, u32 access)
{
	return &pools->spares[access - 1][size > BIT_ULL(RF_CHUNK_SHIFT)];
}

struct rf_chunk *rf_spare_take(struct rf_pools *pools, u64 size, u32 access, u64 limit)
{
	struct rf_spares *spares = spares_for(pools, size, access);
	struct rf_chunk *chunk;
	unsigned long flags;

	if (size > LARGE_BYTES)
		return NULL;
	spin_lock_irqsave(&pools->spares_lock, flags);
	chunk = spares->first;
	if (chunk && chunk->io_page + chunk->pages - 1 <= limit) {
		spares->first = chunk->next;
		chunk->next = NULL;
		rf_chunk_divide(chunk, chunk->pages > RF_CHUNK_PAGES ? LARGE_BYTES : size);
	} else {
		chunk = NULL;
	}
	spin_unlock_irqrestore(&pools->spares_lock, flags);
	return chunk;
}

void rf_spare_give(struct rf_pools *pools, struct rf_chunk *chunk)
{
	struct rf_spares *spares = spares_for(pools, chunk->pages * PAGE_SIZE, chunk->access);
	unsigned long flags;

	spin_lock_irqsave(&pools->spares_lock, flags);
	chunk->next = spares->first;
	spares->first = chunk;
	spin_unlock_irqrestore(&pools->spares_lock, flags);
}

static bool add_spare(struct rf_pools *pools, u64 size, u32 access)
{
	struct rf_txn txn = { .domain = pools->store.domain };
	struct rf_chunk *chunk = rf_chunk_create(pools, &txn, size, access, U64_MAX, false);

	rf_txn_end(&txn);
	if (chunk) {
		chunk->is_spare = true;
		rf_spare_give(pools, chunk);
	}
	return chunk;
}

static bool drop_spare(struct rf_pools *pools, u64 size, u32 access)
{
	struct rf_chunk *chunk = rf_spare_take(pools, size, access, U64_MAX);
	struct rf_txn txn = { .domain = pools->store.domain };
	bool found = chunk;

	if (found)
		rf_chunk_destroy(pools, &txn, chunk);
	rf_txn_end(&txn);
	return found;
}

static void keep(struct rf_pools *pools, u64 size, u32 most, u32 cap)
{
	u32 wanted = min_t(u32, most, cap / CAP_SHARE / rf_chunk_pages(size));

	/* The directions take turns, so that both get some where the host has little room. */
	for (unsigned int turn = 0; turn < 2 * SPARES_PER_DIRECTION; turn++) {
		u32 access = turn % 2 ? VIRTIO_IOMMU_MAP_F_WRITE : VIRTIO_IOMMU_MAP_F_READ;
		unsigned int *count = &spares_for(pools, size, access)->count;

		if (*count < wanted)
			*count += add_spare(pools, size, access);
		else if (*count > wanted)
			*count -= drop_spare(pools, size, access);
	}
}

void rf_spares_keep(struct rf_pools *pools, u32 cap)
{
	/* With the smallest slots, so that each has room for the records of any size. */
	keep(pools, BIT_ULL(RF_SMALLEST_SLOT_SHIFT), SPARES_PER_DIRECTION, cap);
	pools->has_disk = pools->store.domain->copies_for_disk;
	keep(pools, LARGE_BYTES, pools->has_disk, cap);
}
