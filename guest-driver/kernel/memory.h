/* SPDX-License-Identifier: GPL-2.0 */
/* Giving memory back to the host, and following RAM that it adds. */
#ifndef RF_MEMORY_H
#define RF_MEMORY_H

#include <linux/notifier.h>
#include <linux/page_reporting.h>
#include <linux/workqueue.h>

#include "../core/space.h"

/* Of the largest blocks that are taken from the page allocator: the host's huge pages. */
#define RF_BLOCK_ORDER 9

struct rf_balloon {
	/* Covers the next two. The OOM notifier takes it. */
	spinlock_t lock;
	struct list_head blocks;
	u64 pages;
	bool deflates_on_oom;
	struct notifier_block on_oom;
};

struct rf_memory {
	/* Only this work changes what is reported, or adds to the balloon. */
	struct delayed_work follow;
	bool is_running;
	struct page_reporting_dev_info reporter;
	bool is_reporting;
	/* Whether Linux may take pages for reported that the host has since backed again. */
	bool has_stale_reports;
	/* After a sleep, the host may be one that was given nothing. */
	bool has_woken;
	struct rf_balloon balloon;
};

/* memory.c */
void rf_memory_init(struct rf_memory *memory);
void rf_memory_start(struct rf_memory *memory);
void rf_memory_stop(struct rf_memory *memory);
/* Has the host asked what it wants. Both may be called in any context. */
void rf_memory_ask(struct rf_memory *memory);
void rf_memory_wake(struct rf_memory *memory);
/* Up to RINGFENCE_MEMORY_RANGES ranges of physical pages, which the caller owns meanwhile. */
int rf_give_back(struct rf_memory *memory, const struct rf_range *ranges, unsigned int count);

/* reporting.c */
void rf_reporting_set(struct rf_memory *memory, bool is_wanted);

/* balloon.c */
void rf_balloon_init(struct rf_balloon *balloon);
/* Takes up to 2^order pages, unless the guest would be left with too few. */
struct page *rf_take_spare_pages(unsigned int order, gfp_t gfp);
/* Takes one step towards this size. False if the guest has no pages to spare. */
bool rf_balloon_step(struct rf_memory *memory, u64 wanted);
/* Returns the pages that it has freed, which may be more. */
u64 rf_balloon_deflate(struct rf_balloon *balloon, u64 pages);

#endif
