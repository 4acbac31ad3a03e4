// SPDX-License-Identifier: GPL-2.0
#include "coherent.h"

static u64 coherent_map(struct rf_store *store, struct rf_txn *txn,
			const struct rf_map_request *request, const struct rf_segment *segment)
{
	struct rf_span span = rf_span_of(request, segment);
	u64 io_page;

	if (!rf_txn_reserve(txn))
		return 0;
	io_page = rf_arena_alloc(&store->owner, order_base_2(span.pages), span.limit);
	if (!rf_txn_map_at(txn, io_page, &span))
		return 0;
	atomic_add(span.pages, &store->domain->coherent_pages);
	return rf_store_hold(store, rf_address_in(io_page, segment));
}

static void coherent_unmap(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size,
			   bool skip_sync)
{
	struct rf_span span = { .pages = rf_pages_of(address, size) };

	if (rf_txn_send(txn, RINGFENCE_OP_UNMAP, address >> PAGE_SHIFT, &span)) {
		rf_arena_free(&store->owner, address >> PAGE_SHIFT, order_base_2(span.pages));
		rf_count(store->domain->link, pages_unmapped, span.pages);
	}
	atomic_add(-(int)span.pages, &store->domain->coherent_pages);
}

static void coherent_stop(struct rf_store *store)
{
	atomic_set_release(&store->domain->coherent_pages, 0);
}

const struct rf_store_ops rf_coherent = {
	.size = sizeof(struct rf_store),
	.stop = coherent_stop,
	.map = coherent_map,
	.unmap = coherent_unmap,
};
