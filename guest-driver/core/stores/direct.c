// SPDX-License-Identifier: GPL-2.0
#include "direct.h"

/* 16 MiB, unless that would make too many mappings. */
#define SLICE_PAGES 4096
#define MOST_SLICES 4096

/*
 * A vCPU stands still while the host pins, and so do the other vCPUs' requests. So under running
 * devices RAM is mapped in slices, between which they are served.
 */
static int map_in_slices(struct rf_domain *domain, u64 first_page, u64 ram_pages)
{
	u64 pages = max_t(u64, SLICE_PAGES, roundup_pow_of_two(ram_pages) / MOST_SLICES);
	struct rf_span slice = { .pages = domain->setup ? pages : 0, .access = RF_BOTH_WAYS };
	struct rf_txn txn = { .domain = domain };

	do {
		rf_txn_send(&txn, RINGFENCE_OP_MAP_RAM, first_page, &slice);
		rf_txn_end(&txn);
		cond_resched();
		slice.pfn += slice.pages;
	} while (slice.pages && slice.pfn < ram_pages && !txn.error);
	return txn.error;
}

static int direct_start(struct rf_store *store, const struct rf_settings *settings)
{
	struct rf_direct *direct = container_of(store, struct rf_direct, store);
	u64 first_page = rf_space_claim(&store->domain->space, &store->owner, 1);

	if (!first_page)
		return 0;
	direct->base = first_page << PAGE_SHIFT;
	direct->size = settings->ram_pages << PAGE_SHIFT;
	return map_in_slices(store->domain, first_page, settings->ram_pages);
}

const struct rf_store_ops rf_direct = {
	.size = sizeof(struct rf_direct),
	.start = direct_start,
};
