// SPDX-License-Identifier: GPL-2.0
#include "slabs.h"

/* From here on, one direction's pools would take too many entries of the host's IOTLB. */
#define LARGE_POOL_PAGES 1024

static unsigned int slab_order(struct rf_pools *pools)
{
	return pools->granule_order ?: RF_HUGE_ORDER;
}

static u64 all_chunks(struct rf_pools *pools)
{
	return BIT_ULL(1U << (slab_order(pools) - RF_CHUNK_ORDER)) - 1;
}

static struct rf_slab **slabs_of(struct rf_pools *pools, struct rf_txn *txn)
{
	return &pools->lanes[rf_txn_lane(txn)->index].slabs;
}

/* The slab must not be mapped. */
static void free_slab(struct rf_pools *pools, struct rf_slab *slab)
{
	if (slab->io_page)
		rf_arena_free(&pools->store.owner, slab->io_page, slab_order(pools));
	if (slab->pfn)
		rf_pages_free(slab->pfn, slab_order(pools));
	atomic_add(-(1 << slab_order(pools)), &pools->pages);
	kfree(slab);
}

static bool map_slab(struct rf_pools *pools, struct rf_txn *txn, const struct rf_slab *slab)
{
	struct rf_span span = { slab->pfn, 1U << slab_order(pools), slab->access };

	rf_txn_commit(txn);
	if (txn->error)
		return false;
	if (!rf_txn_send(txn, RINGFENCE_OP_MAP, slab->io_page, &span)) {
		/* The host may still have room for a chunk. */
		txn->error = 0;
		return false;
	}
	rf_count(txn->domain->link, pages_mapped, span.pages);
	return true;
}

static struct rf_slab *create_slab(struct rf_pools *pools, struct rf_txn *txn, u32 access,
				   u64 limit)
{
	struct rf_slab *slab = kzalloc(sizeof(*slab), GFP_ATOMIC | __GFP_NOWARN);

	if (!slab)
		return NULL;
	slab->access = access;
	slab->free = all_chunks(pools);
	/* Half of the cap stays for lanes and directions that get no slab. */
	if (rf_pools_charge(pools, 1U << slab_order(pools), READ_ONCE(pools->cap) / 2))
		slab->io_page = rf_arena_alloc(&pools->store.owner, slab_order(pools), limit);
	if (slab->io_page)
		slab->pfn = rf_pages_alloc(slab_order(pools), GFP_ATOMIC);
	if (slab->pfn && map_slab(pools, txn, slab))
		return slab;
	free_slab(pools, slab);
	return NULL;
}

bool rf_slab_cut(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk, u64 limit)
{
	struct rf_slab **place = slabs_of(pools, txn), *slab;
	u64 offset;

	if (slab_order(pools) <= RF_CHUNK_ORDER ||
	    (!pools->granule_order &&
	     atomic_read(&pools->pages_by_access[chunk->access - 1]) < LARGE_POOL_PAGES))
		return false;
	while ((slab = *place) && !(slab->free && slab->access == chunk->access &&
				    slab->io_page + BIT_ULL(slab_order(pools)) - 1 <= limit))
		place = &slab->next;
	if (!slab)
		*place = create_slab(pools, txn, chunk->access, limit);
	slab = *place;
	if (!slab)
		return false;

	offset = __ffs64(slab->free) * RF_CHUNK_PAGES;
	slab->free &= slab->free - 1;
	chunk->slab = slab;
	chunk->io_page = slab->io_page + offset;
	chunk->piece_order = RF_CHUNK_ORDER;
	chunk->pieces[0] = slab->pfn + offset;
	return true;
}

void rf_slab_rejoin(struct rf_pools *pools, struct rf_txn *txn, const struct rf_chunk *chunk)
{
	struct rf_slab **place = slabs_of(pools, txn), *slab = chunk->slab;
	struct rf_span span = { .pages = 1U << slab_order(pools) };

	slab->free |= BIT_ULL((chunk->io_page - slab->io_page) / RF_CHUNK_PAGES);
	if (slab->free != all_chunks(pools))
		return;
	while (*place != slab)
		place = &(*place)->next;
	*place = slab->next;
	/* Pages that the device may still reach are not given to anyone else. */
	if (!rf_txn_send(txn, RINGFENCE_OP_UNMAP, slab->io_page, &span))
		return;
	rf_count(txn->domain->link, pages_unmapped, span.pages);
	free_slab(pools, slab);
}
