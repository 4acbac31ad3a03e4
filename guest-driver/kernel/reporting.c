// SPDX-License-Identifier: GPL-2.0
/* Free page reporting. Linux lends out large free blocks, and the host drops their contents. */
#include <linux/scatterlist.h>

#include "frontend.h"

#ifdef CONFIG_PAGE_REPORTING

static int report(struct page_reporting_dev_info *reporter, struct scatterlist *blocks,
		  unsigned int nr_blocks)
{
	struct rf_memory *memory = container_of(reporter, struct rf_memory, reporter);
	struct rf_range ranges[RINGFENCE_MEMORY_RANGES];
	unsigned int count = 0, i;
	struct scatterlist *block;
	int error = 0;

	for_each_sg(blocks, block, nr_blocks, i) {
		u64 first = page_to_pfn(sg_page(block)), end = first + PHYS_PFN(block->length);

		for (; first < end && !error; first += RINGFENCE_MEMORY_RANGE_PAGES) {
			ranges[count++] = (struct rf_range) {
				first, min_t(u64, end - first, RINGFENCE_MEMORY_RANGE_PAGES)
			};
			if (count == ARRAY_SIZE(ranges)) {
				error = rf_give_back(memory, ranges, count);
				count = 0;
			}
		}
	}
	return count ? rf_give_back(memory, ranges, count) : error;
}

/* Linux reports a block once, until it has been allocated again. So each free one is, for a moment. */
static void renew_free_blocks(void)
{
	gfp_t gfp = GFP_HIGHUSER_MOVABLE & ~__GFP_RECLAIM;
	struct page *block, *next;
	LIST_HEAD(blocks);

	while ((block = rf_take_spare_pages(RF_BLOCK_ORDER, gfp))) {
		list_add(&block->lru, &blocks);
		cond_resched();
	}
	list_for_each_entry_safe(block, next, &blocks, lru) {
		list_del(&block->lru);
		__free_pages(block, RF_BLOCK_ORDER);
		cond_resched();
	}
}

void rf_reporting_set(struct rf_memory *memory, bool is_wanted)
{
	/* Poison has to stay in a free page. */
	if (is_wanted == memory->is_reporting || page_poisoning_enabled_static())
		return;
	if (!is_wanted) {
		page_reporting_unregister(&memory->reporter);
		WRITE_ONCE(memory->is_reporting, false);
		memory->has_stale_reports = true;
		return;
	}
	if (memory->has_stale_reports)
		renew_free_blocks();
	memory->has_stale_reports = false;
	memory->reporter = (struct page_reporting_dev_info) {
		.report = report,
		.order = RF_BLOCK_ORDER,
	};
	/* It fails if another balloon reports already, which the host then shows. */
	WRITE_ONCE(memory->is_reporting, !page_reporting_register(&memory->reporter));
}

#else

void rf_reporting_set(struct rf_memory *memory, bool is_wanted)
{
}

#endif
