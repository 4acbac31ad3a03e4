// SPDX-License-Identifier: GPL-2.0
#include "eviction.h"
#include "flush.h"
#include "page_state.h"

/* Bounds the search that one miss does with interrupts off. */
#define LEAVES_PER_SEARCH 256
/* Evicting several pages at once spreads the exit over the misses that follow. */
#define CAP_SHARE_PER_EVICTION 16

#define for_each_leaf(leaf, cache) \
	for (struct rf_leaf *leaf = smp_load_acquire(&(cache)->leaves); leaf; leaf = leaf->next)

/* Evicts the leaf's idle pages of at least this age, and ages the other idle ones. */
static unsigned int evict_leaf(struct rf_txn *txn, struct rf_leaf *leaf, int age)
{
	struct rf_cache *cache = txn->domain->cache;
	unsigned int evicted = 0;

	for (unsigned int slot = 0; slot < RF_LEAF_PAGES; slot++) {
		atomic_t *state = &leaf->states[slot];
		int old = atomic_read(state);

		if ((old & ~RF_AGE_MASK) != RF_LIVE)
			continue;
		if ((old & RF_AGE_MASK) < age * RF_AGE_ONE) {
			atomic_try_cmpxchg(state, &old, old + RF_AGE_ONE);
		} else if (atomic_try_cmpxchg(state, &old, old | RF_QUEUED)) {
			rf_flush_add(txn, rf_slot_page(cache, leaf, slot), 1U << cache->granule_order,
				     state);
			evicted++;
		}
	}
	rf_count(txn->domain->link, evictions, evicted);
	return evicted;
}

void rf_evict_if_full(struct rf_txn *txn)
{
	struct rf_cache *cache = txn->domain->cache;
	struct rf_leaf *leaf;
	unsigned int wanted, evicted = 0;

	/* Above the cap no page is kept past its last user, so there is little to find. */
	if (!cache->cap || (u32)atomic_read(&cache->mapped) != cache->cap)
		return;

	/* A clock: a page that was used since the hand last passed gets a second chance. */
	wanted = min_t(u32, cache->cap / CAP_SHARE_PER_EVICTION + 1, RINGFENCE_BATCH_MAX / 2);
	leaf = smp_load_acquire(&cache->hand);
	for (unsigned int i = 0; i < LEAVES_PER_SEARCH && evicted < wanted; i++) {
		leaf = leaf ?: smp_load_acquire(&cache->leaves);
		if (!leaf)
			return;
		evicted += evict_leaf(txn, leaf, 1);
		leaf = leaf->next;
	}
	smp_store_release(&cache->hand, leaf);
	txn->flush |= evicted;
}

static void evict_leaves(struct rf_cache *cache, int age)
{
	for_each_leaf(leaf, cache) {
		struct rf_txn txn = { .domain = cache->domain };

		evict_leaf(&txn, leaf, (u32)atomic_read(&cache->mapped) > cache->cap ? 0 : age);
		rf_txn_end(&txn);
	}
}

void rf_evict_aged(struct rf_cache *cache)
{
	evict_leaves(cache, RF_SWEEPS_PER_IDLE_TIME);
}

void rf_evict_all(struct rf_cache *cache)
{
	evict_leaves(cache, 0);
}

/* Owning every page of the leaf keeps everyone else from its address. */
static void return_if_empty(struct rf_cache *cache, struct rf_leaf *leaf)
{
	unsigned int owned;
	u64 io_page;

	for (owned = 0; owned < RF_LEAF_PAGES; owned++) {
		int absent = RF_ABSENT;

		if (!atomic_try_cmpxchg(&leaf->states[owned], &absent, RF_UNMAPPING))
			break;
	}
	io_page = READ_ONCE(leaf->io_page);
	if (owned == RF_LEAF_PAGES && io_page) {
		WRITE_ONCE(leaf->io_page, 0);
		WRITE_ONCE(cache->borrowers[io_page >> rf_leaf_order(cache)], NULL);
		rf_arena_free(&cache->domain->arena, io_page, rf_leaf_order(cache));
		atomic_add(-1, &cache->borrowed);
	}
	while (owned--)
		atomic_set_release(&leaf->states[owned], RF_ABSENT);
}

void rf_return_borrowed(struct rf_cache *cache)
{
	if (!atomic_read(&cache->borrowed))
		return;
	for_each_leaf(leaf, cache) {
		struct rf_txn txn = { .domain = cache->domain };
		u64 io_page = READ_ONCE(leaf->io_page);

		if (!io_page || rf_space_use(&cache->domain->space, io_page) == RF_WINDOW_CACHE)
			continue;
		rf_txn_lane(&txn);
		return_if_empty(cache, leaf);
		rf_txn_end(&txn);
	}
}
