// SPDX-License-Identifier: GPL-2.0
#include "chunks.h"
#include "slabs.h"

static void publish(struct rf_pools *pools, const struct rf_chunk *chunk, struct rf_chunk *as)
{
	for (u64 page = 0; page < chunk->pages; page += RF_CHUNK_PAGES)
		smp_store_release(&pools->chunks[(chunk->io_page + page) / RF_CHUNK_PAGES], as);
}

static void free_pieces(struct rf_chunk *chunk)
{
	for (u32 i = 0; i < chunk->pages >> chunk->piece_order && chunk->pieces[i]; i++) {
		rf_pages_free(chunk->pieces[i], chunk->piece_order);
		chunk->pieces[i] = 0;
	}
}

static bool alloc_pieces(struct rf_chunk *chunk, unsigned int order)
{
	chunk->piece_order = order;
	for (u32 i = 0; i < chunk->pages >> order; i++) {
		chunk->pieces[i] = rf_pages_alloc(order, GFP_ATOMIC);
		if (!chunk->pieces[i]) {
			free_pieces(chunk);
			return false;
		}
	}
	return true;
}

void rf_chunk_destroy(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk)
{
	struct rf_domain *domain = txn->domain;
	struct rf_span span = { .pages = chunk->pages };

	if (chunk->io_page)
		publish(pools, chunk, NULL);
	if (chunk->slab) {
		rf_slab_rejoin(pools, txn, chunk);
		kfree_rcu(chunk, rcu);
		return;
	}
	if (chunk->io_page) {
		/* Pages that the device may still reach are not given to anyone else. */
		if (!rf_txn_send(txn, RINGFENCE_OP_UNMAP, chunk->io_page, &span))
			return;
		rf_arena_free(&pools->store.owner, chunk->io_page, order_base_2(chunk->pages));
		rf_count(domain->link, pages_unmapped, chunk->pages);
	}
	free_pieces(chunk);
	atomic_add(-(int)chunk->pages, &pools->pages);
	kfree_rcu(chunk, rcu);
}

static bool map_chunk(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk, u64 limit)
{
	struct rf_span piece = { .pages = 1U << chunk->piece_order, .access = chunk->access };

	chunk->io_page = rf_arena_alloc(&pools->store.owner, order_base_2(chunk->pages), limit);
	if (!chunk->io_page) {
		rf_note_lack(txn->domain, RF_LACKS_ADDRESSES);
		return false;
	}
	rf_count(txn->domain->link, pages_mapped, chunk->pages);
	for (u32 page = 0; page < chunk->pages && rf_txn_reserve(txn); page += piece.pages) {
		piece.pfn = chunk->pieces[page >> chunk->piece_order];
		rf_txn_add(txn, RINGFENCE_OP_MAP, chunk->io_page + page, &piece, NULL);
	}
	rf_txn_commit(txn);
	return !txn->error;
}

static bool provide_own_memory(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk,
			       u64 limit)
{
	if (!rf_pools_charge(pools, chunk->pages, READ_ONCE(pools->most)))
		rf_note_lack(txn->domain, RF_LACKS_ROOM);
	else if (!alloc_pieces(chunk, RF_CHUNK_ORDER) && !alloc_pieces(chunk, 0))
		rf_note_lack(txn->domain, RF_LACKS_MEMORY);
	else
		return map_chunk(pools, txn, chunk, limit);
	return false;
}

struct rf_chunk *rf_chunk_create(struct rf_pools *pools, struct rf_txn *txn, u64 size, u32 access,
				 u64 limit, bool may_cut)
{
	unsigned int slots = rf_slots_in(order_base_2(size));
	u64 pages = rf_chunk_pages(size);
	struct rf_chunk *chunk;

	chunk = kzalloc(struct_size(chunk, slots, slots) + pages * sizeof(u64),
			GFP_ATOMIC | __GFP_NOWARN);
	if (!chunk) {
		rf_note_lack(txn->domain, RF_LACKS_MEMORY);
		return NULL;
	}
	*chunk = (struct rf_chunk) {
		.pages = pages,
		.access = access,
		.pieces = (u64 *)&chunk->slots[slots],
	};
	rf_chunk_divide(chunk, size);
	limit = min_t(u64, limit, RF_MAX_CHUNKS * RF_CHUNK_PAGES - 1);
	if ((may_cut && pages == RF_CHUNK_PAGES && rf_slab_cut(pools, txn, chunk, limit)) ||
	    provide_own_memory(pools, txn, chunk, limit)) {
		if (chunk->pages == 1U << chunk->piece_order)
			chunk->memory = phys_to_virt(chunk->pieces[0] << PAGE_SHIFT);
		publish(pools, chunk, chunk);
		return chunk;
	}
	rf_chunk_destroy(pools, txn, chunk);
	return NULL;
}
