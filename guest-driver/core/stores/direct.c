// SPDX-License-Identifier: GPL-2.0
#include "direct.h"

/* 16 MiB, unless that would make too many mappings. */
#define SLICE_PAGES 4096
#define MOST_SLICES 4096

/*
 * A vCPU stands still while the host pins, and so do the other vCPUs' requests. So under running
 * devices RAM is mapped in slices, between which they are served.
 */
static int map_up_to(struct rf_direct *direct, u64 first, u64 end)
{
	struct rf_span slice = { .pfn = first, .access = RF_BOTH_WAYS };
	struct rf_txn txn = { .domain = direct->store.domain };
	u64 pages = RF_MOST_PAGES;

	if (txn.domain->setup)
		pages = max_t(u64, SLICE_PAGES, BIT_ULL(order_base_2(end)) / MOST_SLICES);
	for (; slice.pfn < end && !txn.error; slice.pfn += pages) {
		slice.pages = min_t(u64, pages, end - slice.pfn);
		rf_txn_send(&txn, RINGFENCE_OP_MAP_RAM, direct->base >> PAGE_SHIFT, &slice);
		rf_txn_end(&txn);
		if (!txn.error && (slice.pfn + slice.pages) << PAGE_SHIFT > direct->size)
			smp_store_release(&direct->size, (slice.pfn + slice.pages) << PAGE_SHIFT);
		cond_resched();
	}
	return txn.error;
}

static int direct_wake(struct rf_store *store)
{
	struct rf_direct *direct = container_of(store, struct rf_direct, store);

	return map_up_to(direct, 0, direct->size >> PAGE_SHIFT);
}

static int direct_grow(struct rf_store *store, u64 ram_pages)
{
	struct rf_direct *direct = container_of(store, struct rf_direct, store);

	if (!direct->base)
		return 0;
	return map_up_to(direct, direct->size >> PAGE_SHIFT,
			 min_t(u64, ram_pages, store->domain->space.window_pages));
}

static int direct_start(struct rf_store *store, const struct rf_settings *settings)
{
	struct rf_direct *direct = container_of(store, struct rf_direct, store);

	direct->base = rf_space_claim(&store->domain->space, &store->owner, 1) << PAGE_SHIFT;
	return direct_grow(store, settings->ram_pages);
}

const struct rf_store_ops rf_direct = {
	.size = sizeof(struct rf_direct),
	.start = direct_start,
	.grow = direct_grow,
	.wake = direct_wake,
};
