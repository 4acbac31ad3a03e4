// SPDX-License-Identifier: GPL-2.0
#include "direct.h"

/* 16 MiB, unless that would make too many mappings. */
#define SLICE_PAGES 4096
#define MOST_SLICES 4096

/*
 * A vCPU stands still while the host pins, and so do the other vCPUs' requests. So under running
 * devices RAM is mapped in slices, between which they are served.
 */
static int direct_wake(struct rf_store *store)
{
	struct rf_direct *direct = container_of(store, struct rf_direct, store);
	struct rf_span slice = { .access = RF_BOTH_WAYS };
	struct rf_txn txn = { .domain = store->domain };
	u64 ram_pages = direct->size >> PAGE_SHIFT, pages = RF_MOST_PAGES;

	if (store->domain->setup)
		pages = max_t(u64, SLICE_PAGES, BIT_ULL(order_base_2(ram_pages)) / MOST_SLICES);
	for (; slice.pfn < ram_pages && !txn.error; slice.pfn += pages) {
		slice.pages = min_t(u64, pages, ram_pages - slice.pfn);
		rf_txn_send(&txn, RINGFENCE_OP_MAP_RAM, direct->base >> PAGE_SHIFT, &slice);
		rf_txn_end(&txn);
		cond_resched();
	}
	return txn.error;
}

static int direct_start(struct rf_store *store, const struct rf_settings *settings)
{
	struct rf_direct *direct = container_of(store, struct rf_direct, store);

	direct->base = rf_space_claim(&store->domain->space, &store->owner, 1) << PAGE_SHIFT;
	direct->size = direct->base ? settings->ram_pages << PAGE_SHIFT : 0;
	return direct_wake(store);
}

const struct rf_store_ops rf_direct = {
	.size = sizeof(struct rf_direct),
	.start = direct_start,
	.wake = direct_wake,
};
