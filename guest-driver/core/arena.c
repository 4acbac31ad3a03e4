// SPDX-License-Identifier: GPL-2.0
#include "arena.h"

#define WORD_ORDER 6

static u64 words_in(unsigned int order)
{
	return order > WORD_ORDER ? BIT_ULL(order - WORD_ORDER) : 1;
}

/* Takes a free range, or frees a taken one. */
static void toggle(struct rf_owner *owner, u64 io_page, unsigned int order)
{
	u64 mask = order >= WORD_ORDER ? ~0ULL : BIT_ULL(1U << order) - 1;
	u64 first = io_page / RF_WORD_PAGES;
	struct rf_arena *arena = owner->arena;

	for (u64 word = first; word < first + words_in(order); word++) {
		arena->taken[word] ^= mask << (io_page % RF_WORD_PAGES);
		WRITE_ONCE(arena->word_owners[word], arena->taken[word] ? owner : NULL);
	}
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

u64 rf_arena_alloc(struct rf_owner *owner, unsigned int order, u64 limit)
{
	struct rf_arena *arena = owner->arena;
	u64 word, starts = 0, io_page = 0;
	unsigned long flags;

	if (order >= RF_ARENA_ORDERS)
		return 0;

	rf_count(arena->link, pool_misses, 1);
	spin_lock_irqsave(&arena->lock, flags);
	for (word = owner->search_from[order];
	     word < arena->nr_words && word <= limit / RF_WORD_PAGES; word += words_in(order)) {
		if (!arena->taken[word] || arena->word_owners[word] == owner)
			starts = free_starts(&arena->taken[word], order);
		if (starts)
			break;
	}
	owner->search_from[order] = word;
	if (starts && word * RF_WORD_PAGES + __ffs64(starts) + BIT_ULL(order) - 1 <= limit) {
		io_page = word * RF_WORD_PAGES + __ffs64(starts);
		toggle(owner, io_page, order);
		owner->end_word = max_t(u64, owner->end_word, word + words_in(order));
	}
	spin_unlock_irqrestore(&arena->lock, flags);
	return io_page;
}

static void search_again_from(struct rf_owner *owner, u64 word)
{
	for (unsigned int order = 0; order < RF_ARENA_ORDERS; order++)
		owner->search_from[order] = min_t(u64, owner->search_from[order],
						  word & ~(words_in(order) - 1));
}

void rf_arena_free(struct rf_owner *owner, u64 io_page, unsigned int order)
{
	struct rf_arena *arena = owner->arena;
	u64 word = io_page / RF_WORD_PAGES;
	unsigned long flags;

	rf_count(arena->link, pool_misses, 1);
	spin_lock_irqsave(&arena->lock, flags);
	if (arena->word_owners[word] == owner) {
		toggle(owner, io_page, order);
		for (struct rf_owner *any = arena->owners; any; any = any->next)
			if (any == owner || !arena->taken[word])
				search_again_from(any, word);
	}
	spin_unlock_irqrestore(&arena->lock, flags);
}

static bool disown_word(struct rf_owner *owner, u64 word)
{
	struct rf_arena *arena = owner->arena;
	unsigned long flags;
	bool is_owned;

	spin_lock_irqsave(&arena->lock, flags);
	is_owned = word < owner->end_word && arena->word_owners[word] == owner;
	if (is_owned) {
		arena->taken[word] = ~0ULL;
		WRITE_ONCE(arena->word_owners[word], NULL);
	}
	spin_unlock_irqrestore(&arena->lock, flags);
	return is_owned;
}

bool rf_arena_disown(struct rf_owner *owner, struct rf_range *range)
{
	u64 first = (range->first + range->pages) / RF_WORD_PAGES, end;

	while (first < owner->end_word && !disown_word(owner, first))
		first++;
	if (first >= owner->end_word)
		return false;
	for (end = first + 1; disown_word(owner, end); end++)
		;
	*range = (struct rf_range) { first * RF_WORD_PAGES, (end - first) * RF_WORD_PAGES };
	return true;
}

void rf_arena_join(struct rf_arena *arena, struct rf_owner *owner)
{
	unsigned long flags;

	spin_lock_irqsave(&arena->lock, flags);
	*owner = (struct rf_owner) { .arena = arena, .next = arena->owners };
	arena->owners = owner;
	spin_unlock_irqrestore(&arena->lock, flags);
}

void rf_arena_leave(struct rf_owner *owner)
{
	struct rf_owner **place = &owner->arena->owners;
	unsigned long flags;

	spin_lock_irqsave(&owner->arena->lock, flags);
	while (*place != owner)
		place = &(*place)->next;
	*place = owner->next;
	spin_unlock_irqrestore(&owner->arena->lock, flags);
}

/* Whole words, which wastes a little around a hole and keeps start-up short. */
static void withhold(struct rf_arena *arena, u64 first, u64 last)
{
	for (u64 word = first / RF_WORD_PAGES;
	     word <= last / RF_WORD_PAGES && word < arena->nr_words; word++)
		arena->taken[word] = ~0ULL;
}

int rf_arena_init(struct rf_arena *arena, struct rf_link *link, struct rf_space *space)
{
	const struct rf_geometry *geometry = &space->geometry;

	*arena = (struct rf_arena) {
		.link = link,
		.space = space,
		.nr_words = space->arena_pages / RF_WORD_PAGES,
	};
	spin_lock_init(&arena->lock);
	arena->taken = kvcalloc(arena->nr_words, sizeof(u64), GFP_KERNEL);
	arena->word_owners = kvcalloc(arena->nr_words, sizeof(*arena->word_owners), GFP_KERNEL);
	if (!arena->taken || !arena->word_owners)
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
	kvfree(arena->word_owners);
}
