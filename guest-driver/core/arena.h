/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Window 0, from which addresses are allocated: aligned power-of-two ranges, lowest first.
 * Packing them low keeps the host's page tables small and serves narrow DMA masks.
 * The pages of one word of its bitmap have one owner, so an address leads to its owner at once.
 */
#ifndef RF_ARENA_H
#define RF_ARENA_H

#include "link.h"
#include "space.h"

#define RF_ARENA_ORDERS 21
#define RF_WORD_PAGES 64

/* Whoever has addresses, in the arena or as windows. */
struct rf_owner {
	struct rf_arena *arena;
	/* The arena's lock covers the rest. */
	struct rf_owner *next;
	/* The owner has never had a word from this one on. */
	u64 end_word;
	/* The owner can get no range of this order below this word. */
	u64 search_from[RF_ARENA_ORDERS];
};

struct rf_arena {
	/* By word. NULL if the word is free, or withheld. */
	struct rf_owner **word_owners;
	struct rf_link *link;
	struct rf_space *space;
	u64 nr_words;
	spinlock_t lock ____cacheline_aligned;
	/* A bit for each page that is taken. */
	u64 *taken;
	struct rf_owner *owners;
};

int rf_arena_init(struct rf_arena *arena, struct rf_link *link, struct rf_space *space);
void rf_arena_destroy(struct rf_arena *arena);

void rf_arena_join(struct rf_arena *arena, struct rf_owner *owner);
void rf_arena_leave(struct rf_owner *owner);
u64 rf_arena_alloc(struct rf_owner *owner, unsigned int order, u64 limit);
/* Does nothing for a range that was disowned. */
void rf_arena_free(struct rf_owner *owner, u64 io_page, unsigned int order);
/*
 * Finds the owner's next addresses after `range`, and withholds them for good.
 * False if it has no more.
 */
bool rf_arena_disown(struct rf_owner *owner, struct rf_range *range);

#endif
