// SPDX-License-Identifier: GPL-2.0
/* Free page reporting. Linux lends out large free blocks, and the host drops their contents. */
#include <linux/memory_hotplug.h>
#include <linux/scatterlist.h>

#include "memory.h"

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

static void unmark_reported(struct zone *zone)
{
	u64 pfn = ALIGN(zone->zone_start_pfn, BIT(RF_BLOCK_ORDER));

	for (; pfn < zone_end_pfn(zone); pfn += BIT(RF_BLOCK_ORDER)) {
		struct page *page = pfn_to_online_page(pfn);

		spin_lock_irq(&zone->lock);
		if (page && page_zone(page) == zone && PageBuddy(page))
			__ClearPageReported(page);
		spin_unlock_irq(&zone->lock);
		cond_resched();
	}
}

/*
 * Linux reports a free block only once, but the host may have backed it again since: to pin all
 * RAM, or to wake from hibernation. Allocating the blocks would clear their marks too, but with
 * init_on_alloc it would touch every one.
 */
static void forget_earlier_reports(void)
{
	int node;

	for_each_online_node(node)
		for (unsigned int i = 0; i < MAX_NR_ZONES; i++)
			unmark_reported(&NODE_DATA(node)->node_zones[i]);
}

void rf_reporting_set(struct rf_memory *memory, bool is_wanted)
{
	/* Poison has to stay in a free page. */
	if (is_wanted == memory->is_reporting || page_poisoning_enabled_static())
		return;
	if (!is_wanted) {
		page_reporting_unregister(&memory->reporter);
		WRITE_ONCE(memory->is_reporting, false);
		return;
	}
	forget_earlier_reports();
	memory->reporter = (struct page_reporting_dev_info) {
		.report = report,
		.order = RF_BLOCK_ORDER,
	};
	/* Registering fails if another balloon reports already, which the host then shows. */
	WRITE_ONCE(memory->is_reporting, !page_reporting_register(&memory->reporter));
}

#else

void rf_reporting_set(struct rf_memory *memory, bool is_wanted)
{
}

#endif
