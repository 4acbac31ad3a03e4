/* SPDX-License-Identifier: GPL-2.0 */
/* Giving memory back to the host, and following RAM that it adds. */
#ifndef RF_MEMORY_H
#define RF_MEMORY_H

#include <linux/notifier.h>
#include <linux/page_reporting.h>
#include <linux/workqueue.h>

#include "../groups/groups.h"
#include "compat_balloon.h"

/* The order of the largest blocks that are taken from the page allocator: the host's huge pages. */
#define RF_BLOCK_ORDER 9

struct rf_balloon {
	struct balloon_dev_info list;
	/* This includes those that Linux has taken off the list to move them. */
	atomic64_t pages;
	/* This changes only while the balloon is empty. */
	bool deflates_on_oom;
	bool is_inflating;
	struct notifier_block on_oom;
};

struct rf_memory {
	struct rf_frontend *frontend;
	/* Only this work changes what is reported, or adds to the balloon. */
	struct delayed_work follow;
	bool is_running;
	struct page_reporting_dev_info reporter;
	bool is_reporting;
	/* After a sleep, the host may be one that was given nothing. */
	bool has_woken;
	struct rf_balloon balloon;
};

/* memory.c */
void rf_memory_init(struct rf_memory *memory, struct rf_frontend *frontend);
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
/* Takes one step towards this size. False if no page could be taken or freed. */
bool rf_balloon_step(struct rf_balloon *balloon, u64 wanted);
void rf_balloon_empty(struct rf_balloon *balloon);
void rf_balloon_deflate_on_oom(struct rf_balloon *balloon, bool is_wanted);

#endif
