// SPDX-License-Identifier: GPL-2.0
#include "eviction.h"

/* Bounds the search that one miss does with interrupts off. */
#define LEAVES_PER_SEARCH 256
/* Evicting several pages at once spreads the exit over the misses that follow. */
#define CAP_SHARE_PER_EVICTION 16

/* `old` is the state in which the page was found idle. False if it has changed since. */
static bool evict(struct rf_cache *cache, struct rf_txn *txn, struct rf_leaf *leaf, unsigned int slot,
		  int old)
{
	atomic_t *state = &leaf->states[slot];

	if (!atomic_try_cmpxchg(state, &old, old | RF_QUEUED))
		return false;
	rf_flush_add(txn, rf_slot_page(cache, leaf, slot), 1U << cache->granule_order, state,
		     &cache->mapped);
	return true;
}

/* Evicts the leaf's idle pages of at least this age, and ages the other idle ones. */
static unsigned int evict_leaf(struct rf_cache *cache, struct rf_txn *txn, struct rf_leaf *leaf,
			       int age)
{
	unsigned int evicted = 0;

	for (unsigned int slot = 0; slot < RF_LEAF_PAGES; slot++) {
		atomic_t *state = &leaf->states[slot];
		int old = atomic_read(state);

		if ((old & ~RF_AGE_MASK) != RF_LIVE)
			continue;
		if ((old & RF_AGE_MASK) < age * RF_AGE_ONE)
			atomic_try_cmpxchg(state, &old, old + RF_AGE_ONE);
		else
			evicted += evict(cache, txn, leaf, slot, old);
	}
	rf_count(txn->domain->link, evictions, evicted);
	if (age == RF_AGINGS_PER_IDLE_TIME)
		rf_count(txn->domain->link, evictions_when_idle, evicted);
	return evicted;
}

u32 rf_cache_refresh_limit(struct rf_cache *cache)
{
	u64 cap = READ_ONCE(cache->cap), busy = rf_sum(cache->busy);
	u32 limit = min_t(u64, cap + busy, READ_ONCE(cache->most));

	WRITE_ONCE(cache->limit, limit);
	return busy;
}

void rf_evict_if_full(struct rf_cache *cache, struct rf_txn *txn)
{
	u32 cap = READ_ONCE(cache->cap), mapped = rf_cache_mapped(cache), busy;
	unsigned int wanted, evicted = 0;

	if (!cap || mapped < cap)
		return;
	busy = rf_cache_refresh_limit(cache);
	/* Past the host's limits no page is kept after its last user, so there is little to find. */
	if (mapped < (u64)busy + cap && mapped != READ_ONCE(cache->most))
		return;

	/* A clock: a page that was used since the hand last passed gets a second chance. */
	wanted = min_t(u32, cap / CAP_SHARE_PER_EVICTION + 1, RINGFENCE_BATCH_MAX / 2);
	for (unsigned int i = 0; i < LEAVES_PER_SEARCH && evicted < wanted; i++) {
		struct rf_leaf *leaf = rf_leaf_at_hand(cache);

		if (!leaf)
			break;
		evicted += evict_leaf(cache, txn, leaf, 1);
	}
	txn->flush |= evicted;
}

/* Interrupts are off for one leaf at a time. */
static void evict_in_turn(struct rf_cache *cache, struct rf_leaf *leaf, int age)
{
	struct rf_txn txn = { .domain = cache->store.domain };

	evict_leaf(cache, &txn, leaf, age);
	rf_txn_end(&txn);
}

void rf_evict_surplus(struct rf_cache *cache, bool ages)
{
	rf_cache_refresh_limit(cache);
	rf_for_each_leaf(leaf, cache) {
		if (rf_cache_is_over_limit(cache))
			evict_in_turn(cache, leaf, 0);
		else if (ages)
			evict_in_turn(cache, leaf, RF_AGINGS_PER_IDLE_TIME);
		else
			break;
	}
}

void rf_evict_all(struct rf_cache *cache)
{
	rf_for_each_leaf(leaf, cache)
		evict_in_turn(cache, leaf, 0);
}

/* Of the granules from `first` up to `end`, which one leaf has. */
static void evict_among(struct rf_cache *cache, struct rf_leaf *leaf, u64 first, u64 end)
{
	struct rf_txn txn = { .domain = cache->store.domain };

	for (u64 granule = first; granule < end; granule++) {
		unsigned int slot = granule % RF_LEAF_PAGES;
		int old;

		do {
			old = atomic_read(&leaf->states[slot]);
		} while ((old & ~RF_AGE_MASK) == RF_LIVE && !evict(cache, &txn, leaf, slot, old));
	}
	rf_txn_end(&txn);
}

void rf_evict_range(struct rf_cache *cache, struct rf_range pages)
{
	u64 end = min_t(u64, pages.first + pages.pages, smp_load_acquire(&cache->ram_pages));
	u64 first = pages.first >> cache->granule_order;

	if (pages.first >= end)
		return;
	end = ((end - 1) >> cache->granule_order) + 1;
	for (u64 next; first < end; first = next) {
		next = min_t(u64, ALIGN(first + 1, RF_LEAF_PAGES), end);
		for (unsigned int kind = 0; kind < RF_LEAF_KINDS; kind++) {
			struct rf_leaf *leaf = rf_leaf_find(cache, first, kind);

			if (leaf)
				evict_among(cache, leaf, first, next);
		}
	}
}
