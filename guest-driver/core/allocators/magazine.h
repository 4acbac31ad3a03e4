/* SPDX-License-Identifier: GPL-2.0 */
/* A magazine: a stack of free ranges of one size. Magazines chain into larger stacks. */
#ifndef RF_MAGAZINE_H
#define RF_MAGAZINE_H

#include "../arena.h"

/* Ranges above 128 KiB are rare, and go straight to the arena. */
#define RF_MAGAZINE_ORDERS 6
/* Makes a magazine 1 KiB. */
#define RF_MAGAZINE_SIZE 126

struct rf_magazine {
	struct rf_magazine *next;
	unsigned int count;
	u64 io_pages[RF_MAGAZINE_SIZE];
};

static inline void rf_magazine_link(struct rf_magazine **chain, struct rf_magazine *magazine)
{
	magazine->next = *chain;
	*chain = magazine;
}

static inline struct rf_magazine *rf_magazine_unlink(struct rf_magazine **chain)
{
	struct rf_magazine *magazine = *chain;

	if (magazine) {
		*chain = magazine->next;
		magazine->next = NULL;
	}
	return magazine;
}

/* An empty magazine from `spares`, or a new one. NULL if memory is short. */
static inline struct rf_magazine *rf_magazine_empty(struct rf_magazine **spares)
{
	return rf_magazine_unlink(spares) ?:
	       kzalloc(sizeof(struct rf_magazine), GFP_ATOMIC | __GFP_NOWARN);
}

static inline bool rf_magazine_has_room(const struct rf_magazine *magazine)
{
	return magazine && magazine->count < RF_MAGAZINE_SIZE;
}

static inline bool rf_magazine_has_ranges(const struct rf_magazine *magazine)
{
	return magazine && magazine->count;
}

/* The top range, or 0 if there is none or the device cannot address it. */
static inline u64 rf_magazine_pop(struct rf_magazine *magazine, const struct rf_span *span)
{
	if (!rf_magazine_has_ranges(magazine) ||
	    magazine->io_pages[magazine->count - 1] + span->pages - 1 > span->limit)
		return 0;
	return magazine->io_pages[--magazine->count];
}

/* Frees a chain, and gives its ranges back to the arena. */
static inline void rf_magazine_drain(struct rf_magazine **chain, struct rf_owner *owner,
				     unsigned int order)
{
	struct rf_magazine *magazine;

	while ((magazine = rf_magazine_unlink(chain))) {
		while (magazine->count)
			rf_arena_free(owner, magazine->io_pages[--magazine->count], order);
		kfree(magazine);
	}
}

#endif
