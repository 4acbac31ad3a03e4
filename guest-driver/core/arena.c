// SPDX-License-Identifier: GPL-2.0
#include "arena.h"

#define WORD_ORDER 6
#define WORD_PAGES 64

static u64 words_in(unsigned int order)
{
	return order > WORD_ORDER ? BIT_ULL(order - WORD_ORDER) : 1;
}

static void toggle(struct rf_arena *arena, u64 io_page, unsigned int order)
{
	u64 mask = order >= WORD_ORDER ? ~0ULL : BIT_ULL(1U << order) - 1;

	for (u64 i = 0; i < words_in(order); i++)
		arena->taken[io_page / WORD_PAGES + i] ^= mask << (io_page % WORD_PAGES);
}

/* A bit for each page of the word at which a free, aligned range of this order starts. */
static u64 free_starts(const u64 *word, unsigned int order)
{
	static const u64 aligned[WORD_ORDER] = {
		0xffffffffffffffffULL, 0x5555555555555555ULL, 0x1111111111111111ULL,
		0x0101010101010101ULL, 0x0001000100010001ULL, 0x0000000100000001ULL,
	};
	u64 starts = ~*word;

	if (order >= WORD_ORDER) {
		for (u64 i = 0; i < words_in(order); i++)
			if (word[i])
				return 0;
		return 1;
	}
	for (unsigned int i = 0; i < order; i++)
		starts &= starts >> (1U << i);
	return starts & aligned[order];
}

u64 rf_arena_alloc(struct rf_arena *arena, unsigned int order, u64 limit)
{
	u64 word, starts = 0, io_page = 0;
	unsigned long flags;

	if (order >= RF_ARENA_ORDERS)
		return 0;

	rf_count(arena->link, pool_misses, 1);
	spin_lock_irqsave(&arena->lock, flags);
	for (word = arena->search_from[order];
	     word < arena->nr_words && word <= limit / WORD_PAGES; word += words_in(order)) {
		starts = free_starts(&arena->taken[word], order);
		if (starts)
			break;
	}
	arena->search_from[order] = word;
	if (starts && word * WORD_PAGES + __ffs64(starts) + BIT_ULL(order) - 1 <= limit) {
		io_page = word * WORD_PAGES + __ffs64(starts);
		toggle(arena, io_page, order);
	}
	spin_unlock_irqrestore(&arena->lock, flags);
	return io_page;
}

void rf_arena_free(struct rf_arena *arena, u64 io_page, unsigned int order)
{
	unsigned long flags;

	rf_count(arena->link, pool_misses, 1);
	spin_lock_irqsave(&arena->lock, flags);
	toggle(arena, io_page, order);
	for (unsigned int i = 0; i < RF_ARENA_ORDERS; i++)
		arena->search_from[i] = min_t(u64, arena->search_from[i],
					      io_page / WORD_PAGES & ~(words_in(i) - 1));
	spin_unlock_irqrestore(&arena->lock, flags);
}

/* Whole words, which wastes a little around a hole and keeps start-up short. */
static void withhold(struct rf_arena *arena, u64 first, u64 last)
{
	for (u64 word = first / WORD_PAGES; word <= last / WORD_PAGES && word < arena->nr_words;
	     word++)
		arena->taken[word] = ~0ULL;
}

int rf_arena_init(struct rf_arena *arena, struct rf_link *link, const struct rf_space *space)
{
	const struct rf_geometry *geometry = &space->geometry;

	*arena = (struct rf_arena) {
		.link = link,
		.nr_words = BIT_ULL(space->window_shift) / WORD_PAGES,
	};
	spin_lock_init(&arena->lock);
	arena->taken = kvcalloc(arena->nr_words, sizeof(u64), GFP_KERNEL);
	if (!arena->taken)
		return -ENOMEM;

	withhold(arena, 0, geometry->first);
	withhold(arena, geometry->last + 1, U64_MAX);
	for (unsigned int i = 0; i < geometry->nr_holes; i++)
		withhold(arena, geometry->holes[i].first, geometry->holes[i].last);
	return 0;
}

void rf_arena_destroy(struct rf_arena *arena)
{
	kvfree(arena->taken);
}
