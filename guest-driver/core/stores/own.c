// SPDX-License-Identifier: GPL-2.0
#include "own.h"

static struct rf_own *self(struct rf_store *store)
{
	return container_of(store, struct rf_own, store);
}

u64 rf_own_map(struct rf_store *store, struct rf_txn *txn, const struct rf_map_request *request,
	       const struct rf_segment *segment)
{
	struct rf_span span = rf_span_of(request, segment);
	u64 io_page;

	if (!rf_txn_reserve(txn))
		return 0;
	span.is_retry = txn->is_retry;
	io_page = rf_allocator_alloc(self(store)->allocator, txn->lane->index, &span);
	if (!rf_txn_map_at(txn, io_page, &span))
		return 0;
	return rf_store_hold(store, rf_address_in(io_page, segment));
}

void rf_own_unmap(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size, bool skip_sync)
{
	rf_flush_add(txn, address >> PAGE_SHIFT, rf_pages_of(address, size), NULL,
		     self(store)->allocator);
}

void rf_own_reclaim(struct rf_store *store)
{
	rf_flush_and_drain(store->domain, self(store)->allocator);
}

unsigned long rf_own_shape(const struct rf_settings *settings)
{
	return (unsigned long)settings->allocator;
}

int rf_own_start(struct rf_store *store, const struct rf_settings *settings)
{
	self(store)->allocator = settings->allocator->create(&store->owner);
	return self(store)->allocator ? 0 : -ENOMEM;
}

void rf_own_stop(struct rf_store *store)
{
	rf_allocator_destroy(self(store)->allocator);
}

const struct rf_store_ops rf_own = {
	.size = sizeof(struct rf_own),
	.shape = rf_own_shape,
	.start = rf_own_start,
	.stop = rf_own_stop,
	.unmap = rf_own_unmap,
	.reclaim = rf_own_reclaim,
};
