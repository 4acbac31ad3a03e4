// SPDX-License-Identifier: GPL-2.0
#include "slabs.h"

static unsigned int slab_order(struct rf_txn *txn)
{
	return txn->domain->link->settings.granule_order;
}

static u64 all_chunks(struct rf_txn *txn)
{
	return BIT_ULL(1U << (slab_order(txn) - RF_CHUNK_ORDER)) - 1;
}

static struct rf_slab **slabs_of(struct rf_txn *txn)
{
	return &txn->domain->pools->lanes[rf_txn_lane(txn)->index].slabs;
}

/* It must not be mapped. */
static void free_slab(struct rf_txn *txn, struct rf_slab *slab)
{
	if (slab->io_page)
		rf_arena_free(&txn->domain->arena, slab->io_page, slab_order(txn));
	if (slab->pfn)
		rf_pages_free(slab->pfn, slab_order(txn));
	atomic_add(-(1 << slab_order(txn)), &txn->domain->pools->pages);
	kfree(slab);
}

static bool map_slab(struct rf_txn *txn, const struct rf_slab *slab)
{
	struct rf_span span = { slab->pfn, 1U << slab_order(txn), slab->access };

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

static struct rf_slab *create_slab(struct rf_txn *txn, u32 access, u64 limit)
{
	struct rf_slab *slab = kzalloc(sizeof(*slab), GFP_ATOMIC | __GFP_NOWARN);
	struct rf_domain *domain = txn->domain;

	if (!slab)
		return NULL;
	slab->access = access;
	slab->free = all_chunks(txn);
	/* Half of the cap stays for lanes and directions that get no slab. */
	if (rf_pools_charge(domain->pools, 1U << slab_order(txn), domain->pools->max_pages / 2))
		slab->io_page = rf_arena_alloc(&domain->arena, slab_order(txn), limit);
	if (slab->io_page)
		slab->pfn = rf_pages_alloc(slab_order(txn), GFP_ATOMIC);
	if (slab->pfn && map_slab(txn, slab))
		return slab;
	free_slab(txn, slab);
	return NULL;
}

bool rf_slab_cut(struct rf_txn *txn, struct rf_chunk *chunk, u64 limit)
{
	struct rf_slab **place = slabs_of(txn), *slab;
	u64 offset;

	if (slab_order(txn) <= RF_CHUNK_ORDER)
		return false;
	while ((slab = *place) && !(slab->free && slab->access == chunk->access &&
				    slab->io_page + BIT_ULL(slab_order(txn)) - 1 <= limit))
		place = &slab->next;
	if (!slab)
		slab = *place = create_slab(txn, chunk->access, limit);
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

void rf_slab_rejoin(struct rf_txn *txn, const struct rf_chunk *chunk)
{
	struct rf_slab **place = slabs_of(txn), *slab = chunk->slab;
	struct rf_span span = { .pages = 1U << slab_order(txn) };

	slab->free |= BIT_ULL((chunk->io_page - slab->io_page) / RF_CHUNK_PAGES);
	if (slab->free != all_chunks(txn))
		return;
	while (*place != slab)
		place = &(*place)->next;
	*place = slab->next;
	/* Pages that the device may still reach are not given to anyone else. */
	if (!rf_txn_send(txn, RINGFENCE_OP_UNMAP, slab->io_page, &span))
		return;
	rf_count(txn->domain->link, pages_unmapped, span.pages);
	free_slab(txn, slab);
}
