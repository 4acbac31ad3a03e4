// SPDX-License-Identifier: GPL-2.0
/* Pages that the frontend takes from the guest and keeps unused, so that the host can have them. */
#include <linux/mm.h>

#include "frontend.h"

/* The guest keeps this much available, whatever the host wants. */
#define RESERVE_PAGES PHYS_PFN(SZ_32M)
/* Freed when the guest would otherwise kill a process. */
#define OOM_PAGES PHYS_PFN(SZ_8M)

struct page *rf_take_spare_pages(unsigned int order, gfp_t gfp)
{
	if (si_mem_available() < RESERVE_PAGES + (1L << order))
		return NULL;
	return alloc_pages(gfp | __GFP_NORETRY | __GFP_NOMEMALLOC | __GFP_NOWARN, order);
}

/* The largest that is to be had, up to `pages`. It has its order in `private`. */
static struct page *take_block(u64 pages, unsigned int *order)
{
	for (*order = min_t(unsigned int, *order, ilog2(pages));; --*order) {
		struct page *block = rf_take_spare_pages(*order, GFP_HIGHUSER);

		if (block)
			set_page_private(block, *order);
		if (block || !*order)
			return block;
	}
}

static bool inflate(struct rf_memory *memory, u64 pages)
{
	struct rf_range ranges[RINGFENCE_MEMORY_RANGES];
	struct rf_balloon *balloon = &memory->balloon;
	unsigned int count = 0, order = RF_BLOCK_ORDER;
	struct page *block;
	LIST_HEAD(blocks);
	u64 taken = 0;

	while (count < ARRAY_SIZE(ranges) && taken < pages) {
		block = take_block(pages - taken, &order);
		if (!block)
			break;
		list_add(&block->lru, &blocks);
		adjust_managed_page_count(block, -(1L << order));
		ranges[count++] = (struct rf_range) { page_to_pfn(block), BIT_ULL(order) };
		taken += BIT_ULL(order);
	}
	/* Before they join the list, from which they can be freed at any time. */
	if (count)
		rf_give_back(memory, ranges, count);
	spin_lock(&balloon->lock);
	list_splice(&blocks, &balloon->blocks);
	WRITE_ONCE(balloon->pages, balloon->pages + taken);
	spin_unlock(&balloon->lock);
	return taken;
}

u64 rf_balloon_deflate(struct rf_balloon *balloon, u64 pages)
{
	u64 freed = 0;

	while (freed < pages) {
		struct page *block;
		unsigned int order;

		spin_lock(&balloon->lock);
		block = list_first_entry_or_null(&balloon->blocks, struct page, lru);
		if (block) {
			list_del(&block->lru);
			WRITE_ONCE(balloon->pages, balloon->pages - BIT_ULL(page_private(block)));
		}
		spin_unlock(&balloon->lock);
		if (!block)
			break;
		order = page_private(block);
		set_page_private(block, 0);
		adjust_managed_page_count(block, 1L << order);
		__free_pages(block, order);
		freed += BIT_ULL(order);
		cond_resched();
	}
	return freed;
}

bool rf_balloon_step(struct rf_memory *memory, u64 wanted)
{
	u64 held = READ_ONCE(memory->balloon.pages);

	if (held < wanted)
		return inflate(memory, wanted - held);
	rf_balloon_deflate(&memory->balloon, held - wanted);
	return true;
}

static int on_oom(struct notifier_block *notifier, unsigned long unused, void *freed)
{
	struct rf_balloon *balloon = container_of(notifier, struct rf_balloon, on_oom);
	u64 pages = READ_ONCE(balloon->deflates_on_oom) ? rf_balloon_deflate(balloon, OOM_PAGES) : 0;

	*(unsigned long *)freed += pages;
	if (pages)
		rf_memory_ask(container_of(balloon, struct rf_memory, balloon));
	return NOTIFY_OK;
}

void rf_balloon_init(struct rf_balloon *balloon)
{
	spin_lock_init(&balloon->lock);
	INIT_LIST_HEAD(&balloon->blocks);
	balloon->on_oom.notifier_call = on_oom;
}
