// SPDX-License-Identifier: GPL-2.0
/*
 * Pages that the frontend takes from the guest and keeps unused, so that the host can have them.
 * They are in Linux's own balloon list, so compaction and memory unplug can move them, and dumps
 * and hibernation leave them out.
 */
#include <linux/mm.h>
#include <linux/vmstat.h>

#include "memory.h"

/* The guest keeps this much available for its kernel, whatever the host wants. */
#define RESERVE_PAGES ((long)PHYS_PFN(SZ_32M))
/* Freed when the guest would otherwise kill a process. */
#define OOM_PAGES PHYS_PFN(SZ_8M)
/* Taken from the list at a time, with interrupts off. */
#define DEFLATE_PAGES 512

static struct rf_memory *memory_of(struct rf_balloon *balloon)
{
	return container_of(balloon, struct rf_memory, balloon);
}

/* The kernel's own allocations cannot use ZONE_MOVABLE. */
static long available_to_kernel(void)
{
	long pages = si_mem_available();
	int node;

	for_each_online_node(node) {
		struct zone *zone = &NODE_DATA(node)->node_zones[ZONE_MOVABLE];
		long spare = zone_page_state(zone, NR_FREE_PAGES) +
			     zone_page_state(zone, NR_ZONE_INACTIVE_FILE) +
			     zone_page_state(zone, NR_ZONE_ACTIVE_FILE) - high_wmark_pages(zone);

		pages -= max(spare, 0L);
	}
	return pages;
}

/*
 * The allocator empties the kernel's zones before it drops cache in ZONE_MOVABLE. So blocks from
 * the kernel's reserve go to `borrowed`, until the allocator has to turn to that cache.
 */
static struct page *take_spare_block(unsigned int order, struct list_head *borrowed)
{
	while (si_mem_available() >= RESERVE_PAGES + (1L << order)) {
		bool is_kernel_short = available_to_kernel() < RESERVE_PAGES;
		struct page *block;

		block = alloc_pages(RF_BALLOON_GFP | __GFP_NORETRY | __GFP_NOMEMALLOC | __GFP_NOWARN,
				    order);
		if (!block || !is_kernel_short || page_zonenum(block) == ZONE_MOVABLE)
			return block;
		set_page_private(block, order);
		list_add(&block->lru, borrowed);
		cond_resched();
	}
	return NULL;
}

static void free_borrowed(struct list_head *borrowed)
{
	struct page *block, *next;

	list_for_each_entry_safe(block, next, borrowed, lru) {
		unsigned int order = page_private(block);

		list_del(&block->lru);
		set_page_private(block, 0);
		__free_pages(block, order);
	}
}

/* With deflate_on_oom the pages are still the guest's to use, so they count as its RAM. */
static void count_as_ram(struct rf_balloon *balloon, struct page *page, long pages)
{
	if (!balloon->deflates_on_oom)
		adjust_managed_page_count(page, pages);
}

/* Takes the largest blocks that are to be had, which keeps the host's huge pages whole. */
static bool inflate(struct rf_balloon *balloon, u64 pages)
{
	struct rf_range ranges[RINGFENCE_MEMORY_RANGES];
	unsigned int count = 0, order = RF_BLOCK_ORDER;
	LIST_HEAD(borrowed);
	u64 taken = 0;

	WRITE_ONCE(balloon->is_inflating, true);
	while (count < ARRAY_SIZE(ranges) && taken < pages) {
		struct page *block;

		order = min_t(unsigned int, order, ilog2(pages - taken));
		block = take_spare_block(order, &borrowed);
		if (!block && !order--)
			break;
		if (!block)
			continue;
		split_page(block, order);
		count_as_ram(balloon, block, -(1L << order));
		ranges[count++] = (struct rf_range) { page_to_pfn(block), BIT_ULL(order) };
		taken += BIT_ULL(order);
	}
	WRITE_ONCE(balloon->is_inflating, false);
	free_borrowed(&borrowed);

	/* Before they join the list, from which they can be moved or freed at any time. */
	if (count)
		rf_give_back(memory_of(balloon), ranges, count);
	atomic64_add(taken, &balloon->pages);
	for (unsigned int i = 0; i < count; i++) {
		LIST_HEAD(block);

		for (u64 pfn = ranges[i].first; pfn < ranges[i].first + ranges[i].pages; pfn++)
			list_add(&pfn_to_page(pfn)->lru, &block);
		balloon_page_list_enqueue(&balloon->list, &block);
	}
	return taken;
}

/* Frees fewer pages than asked while Linux is moving some. */
static u64 deflate(struct rf_balloon *balloon, u64 pages)
{
	u64 freed = 0;

	while (freed < pages) {
		struct page *page, *next;
		LIST_HEAD(taken);
		size_t count;
		long run = 0;

		count = balloon_page_list_dequeue(&balloon->list, &taken,
						  min_t(u64, pages - freed, DEFLATE_PAGES));
		if (!count)
			break;
		list_for_each_entry_safe(page, next, &taken, lru) {
			run++;
			if (list_entry_is_head(next, &taken, lru) || page_zone(next) != page_zone(page)) {
				count_as_ram(balloon, page, run);
				run = 0;
			}
			list_del(&page->lru);
			put_page(page);
		}
		/* Last, so that `deflates_on_oom` stays as it is until they are counted. */
		atomic64_sub(count, &balloon->pages);
		freed += count;
		cond_resched();
	}
	return freed;
}

void rf_balloon_empty(struct rf_balloon *balloon)
{
	while (atomic64_read(&balloon->pages))
		if (!deflate(balloon, U64_MAX))
			schedule_timeout_uninterruptible(1);
}

bool rf_balloon_step(struct rf_balloon *balloon, u64 wanted)
{
	u64 held = atomic64_read(&balloon->pages);

	return held < wanted ? inflate(balloon, wanted - held) : deflate(balloon, held - wanted);
}

void rf_balloon_deflate_on_oom(struct rf_balloon *balloon, bool is_wanted)
{
	if (is_wanted == balloon->deflates_on_oom)
		return;
	/* The balloon's pages were counted by the other rule. */
	rf_balloon_empty(balloon);
	WRITE_ONCE(balloon->deflates_on_oom, is_wanted);
}

static int move_page(struct balloon_dev_info *list, struct page *new, struct page *old,
		     enum migrate_mode mode)
{
	struct rf_balloon *balloon = container_of(list, struct rf_balloon, list);

	/* To make room for a block of its own, the balloon would only scatter another. */
	if (READ_ONCE(balloon->is_inflating))
		return -EAGAIN;
	rf_give_back(memory_of(balloon), &(struct rf_range) { page_to_pfn(new), 1 }, 1);
	if (page_zone(new) != page_zone(old)) {
		count_as_ram(balloon, old, 1);
		count_as_ram(balloon, new, -1);
	}
	rf_balloon_swap_pages(list, new, old);
	return 0;
}

static int on_oom(struct notifier_block *notifier, unsigned long unused, void *freed)
{
	struct rf_balloon *balloon = container_of(notifier, struct rf_balloon, on_oom);
	u64 pages = READ_ONCE(balloon->deflates_on_oom) ? deflate(balloon, OOM_PAGES) : 0;

	*(unsigned long *)freed += pages;
	if (pages)
		rf_memory_ask(memory_of(balloon));
	return NOTIFY_OK;
}

void rf_balloon_init(struct rf_balloon *balloon)
{
	balloon_devinfo_init(&balloon->list);
	balloon->list.migratepage = move_page;
	balloon->on_oom.notifier_call = on_oom;
}
