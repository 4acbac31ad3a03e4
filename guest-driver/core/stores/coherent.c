// SPDX-License-Identifier: GPL-2.0
#include "coherent.h"

/* A mapping for each run of adjacent pages. After a failure the caller unmaps the whole span. */
static void map_scattered(struct rf_txn *txn, u64 io_page, const struct rf_span *span)
{
	u8 *memory = (u8 *)(uintptr_t)(span->pfn << PAGE_SHIFT);
	struct rf_span run = *span;

	rf_count(txn->domain->link, pages_mapped, span->pages);
	for (u64 done = 0; done < span->pages && rf_txn_reserve(txn); done += run.pages) {
		run.pfn = rf_pfn_of(memory + done * PAGE_SIZE);
		for (run.pages = 1; done + run.pages < span->pages; run.pages++)
			if (rf_pfn_of(memory + (done + run.pages) * PAGE_SIZE) != run.pfn + run.pages)
				break;
		rf_txn_add(txn, RINGFENCE_OP_MAP, io_page + done, &run, NULL);
	}
}

static u64 coherent_map(struct rf_store *store, struct rf_txn *txn,
			const struct rf_map_request *request, const struct rf_segment *segment)
{
	struct rf_span span = rf_span_of(request, segment);
	u64 io_page;

	if (!rf_txn_reserve(txn))
		return 0;
	io_page = rf_arena_alloc(&store->owner, order_base_2(span.pages), span.limit);
	if (io_page && request->is_scattered)
		map_scattered(txn, io_page, &span);
	else if (!rf_txn_map_at(txn, io_page, &span))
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
