// SPDX-License-Identifier: GPL-2.0
#include "spares.h"
#include "chunks.h"

/* A packet of 64 KiB can need a slot of each size. */
#define SPARES_PER_DIRECTION 8
/* A direction's spares take no more of the cap than one part in this many. */
#define CAP_SHARE 16

struct rf_chunk *rf_spare_take(struct rf_pools *pools, u64 size, u32 access, u64 limit)
{
	struct rf_chunk *chunk;
	unsigned long flags;

	if (size > BIT_ULL(RF_CHUNK_SHIFT))
		return NULL;
	spin_lock_irqsave(&pools->spares_lock, flags);
	chunk = pools->spares[access - 1];
	if (chunk && chunk->io_page + chunk->pages - 1 <= limit) {
		pools->spares[access - 1] = chunk->next;
		chunk->next = NULL;
		rf_chunk_divide(chunk, size);
	} else {
		chunk = NULL;
	}
	spin_unlock_irqrestore(&pools->spares_lock, flags);
	return chunk;
}

void rf_spare_give(struct rf_pools *pools, struct rf_chunk *chunk)
{
	unsigned long flags;

	spin_lock_irqsave(&pools->spares_lock, flags);
	chunk->next = pools->spares[chunk->access - 1];
	pools->spares[chunk->access - 1] = chunk;
	spin_unlock_irqrestore(&pools->spares_lock, flags);
}

static bool add_spare(struct rf_pools *pools, u32 access)
{
	struct rf_txn txn = { .domain = pools->store.domain };
	/* With the smallest slots, so that it has room for the records of any size. */
	struct rf_chunk *chunk = rf_chunk_create(pools, &txn, BIT_ULL(RF_SMALLEST_SLOT_SHIFT),
						 access, U64_MAX, false);

	rf_txn_end(&txn);
	if (chunk) {
		chunk->is_spare = true;
		rf_spare_give(pools, chunk);
	}
	return chunk;
}

static bool drop_spare(struct rf_pools *pools, u32 access)
{
	struct rf_chunk *chunk = rf_spare_take(pools, BIT_ULL(RF_CHUNK_SHIFT), access, U64_MAX);
	struct rf_txn txn = { .domain = pools->store.domain };
	bool found = chunk;

	if (found)
		rf_chunk_destroy(pools, &txn, chunk);
	rf_txn_end(&txn);
	return found;
}

void rf_spares_keep(struct rf_pools *pools, u32 cap)
{
	u32 wanted = min_t(u32, SPARES_PER_DIRECTION, cap / CAP_SHARE / RF_CHUNK_PAGES);

	/* The directions take turns, so that both get some where the host has little room. */
	for (unsigned int turn = 0; turn < 2 * SPARES_PER_DIRECTION; turn++) {
		u32 access = turn % 2 ? VIRTIO_IOMMU_MAP_F_WRITE : VIRTIO_IOMMU_MAP_F_READ;
		unsigned int *count = &pools->nr_spares[access - 1];

		if (*count < wanted)
			*count += add_spare(pools, access);
		else if (*count > wanted)
			*count -= drop_spare(pools, access);
	}
}
