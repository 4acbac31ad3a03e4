/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The shared pool of I/O addresses: aligned power-of-two ranges of window 0, lowest first.
 * Packing them low keeps the host's page tables small and serves narrow DMA masks.
 */
#ifndef RF_ARENA_H
#define RF_ARENA_H

#include "link.h"
#include "space.h"

#define RF_ARENA_ORDERS 21

struct rf_arena {
	struct rf_link *link;
	spinlock_t lock;
	u64 nr_words;
	/* A bit for each page that is taken. */
	u64 *taken;
	/* No range of this order is free below this word. */
	u64 search_from[RF_ARENA_ORDERS];
};

int rf_arena_init(struct rf_arena *arena, struct rf_link *link, const struct rf_space *space);
void rf_arena_destroy(struct rf_arena *arena);
u64 rf_arena_alloc(struct rf_arena *arena, unsigned int order, u64 limit);
void rf_arena_free(struct rf_arena *arena, u64 io_page, unsigned int order);

#endif
