// SPDX-License-Identifier: GPL-2.0
#include "leaves.h"

static u64 entries_for(const struct rf_cache *cache, u64 ram_pages)
{
	return (ALIGN(ram_pages, BIT_ULL(rf_leaf_order(cache))) >> rf_leaf_order(cache)) * RF_LEAF_KINDS;
}

int rf_leaves_span(struct rf_cache *cache, u64 ram_pages)
{
	struct rf_leaf **old = cache->table, **table;
	unsigned long flags;

	ram_pages = rf_space_spanned(&cache->store.domain->space, ram_pages);
	if (ram_pages <= cache->ram_pages)
		return 0;
	table = kvcalloc(entries_for(cache, ram_pages), sizeof(*table), GFP_KERNEL);
	if (!table)
		return -ENOMEM;

	spin_lock_irqsave(&cache->leaves_lock, flags);
	rf_for_each_leaf(leaf, cache)
		table[leaf->index] = leaf;
	smp_store_release(&cache->table, table);
	spin_unlock_irqrestore(&cache->leaves_lock, flags);
	smp_store_release(&cache->ram_pages, ram_pages);
	smp_store_release(&cache->nr_pages, cache->granule_order ? 0 : ram_pages);
	if (old)
		synchronize_rcu_expedited();
	kvfree(old);
	return 0;
}

struct rf_leaf *rf_leaf_create(struct rf_cache *cache, u64 index, u64 io_page)
{
	struct rf_leaf *leaf = kzalloc(sizeof(*leaf), GFP_ATOMIC | __GFP_NOWARN), *other;
	unsigned long flags;

	if (!leaf)
		return NULL;
	leaf->io_page = io_page;
	leaf->index = index;
	spin_lock_irqsave(&cache->leaves_lock, flags);
	other = cache->table[index];
	if (!other) {
		leaf->next = cache->leaves;
		if (leaf->next)
			leaf->next->previous = leaf;
		smp_store_release(&cache->leaves, leaf);
		smp_store_release(&cache->table[index], leaf);
		WRITE_ONCE(cache->nr_leaves, cache->nr_leaves + 1);
	}
	spin_unlock_irqrestore(&cache->leaves_lock, flags);
	if (other)
		kfree(leaf);
	return other ?: leaf;
}

bool rf_leaf_borrow(struct rf_cache *cache, struct rf_leaf *leaf, u64 limit)
{
	unsigned int order = rf_leaf_order(cache);
	u64 io_page;

	/* Half of the device's addresses stay free for mappings outside the cache. */
	limit = min_t(u64, limit, (cache->nr_borrowers << order) - 1);
	if ((u64)atomic_read(&cache->borrowed) >= (limit >> order) / 2)
		return false;
	io_page = rf_arena_alloc(&cache->store.owner, order, limit);
	if (!io_page)
		return false;

	WRITE_ONCE(cache->borrowers[io_page >> order], leaf);
	if (cmpxchg(&leaf->io_page, 0, io_page)) {
		WRITE_ONCE(cache->borrowers[io_page >> order], NULL);
		rf_arena_free(&cache->store.owner, io_page, order);
	} else {
		atomic_add(1, &cache->borrowed);
	}
	return true;
}

struct rf_leaf *rf_leaf_at_hand(struct rf_cache *cache)
{
	struct rf_leaf *leaf;
	unsigned long flags;

	spin_lock_irqsave(&cache->leaves_lock, flags);
	leaf = cache->hand ?: cache->leaves;
	cache->hand = leaf ? leaf->next : NULL;
	spin_unlock_irqrestore(&cache->leaves_lock, flags);
	return leaf;
}

static bool looks_empty(struct rf_leaf *leaf)
{
	for (unsigned int slot = 0; slot < RF_LEAF_PAGES; slot++)
		if (atomic_read(&leaf->states[slot]) != RF_ABSENT)
			return false;
	return true;
}

/* Owning every page of the leaf keeps everyone else from it. Others spin meanwhile. */
static bool take_all_pages(struct rf_leaf *leaf)
{
	unsigned int owned;
	bool has_all;

	for (owned = 0; owned < RF_LEAF_PAGES; owned++) {
		int absent = RF_ABSENT;

		if (!atomic_try_cmpxchg(&leaf->states[owned], &absent, RF_UNMAPPING))
			break;
	}
	has_all = owned == RF_LEAF_PAGES;
	while (owned--)
		atomic_set_release(&leaf->states[owned], has_all ? RF_GONE : RF_ABSENT);
	return has_all;
}

static void remove_leaf(struct rf_cache *cache, struct rf_leaf *leaf)
{
	struct rf_leaf **place = leaf->previous ? &leaf->previous->next : &cache->leaves;
	u64 io_page = READ_ONCE(leaf->io_page), range = io_page >> rf_leaf_order(cache);

	lockdep_assert_held(&cache->leaves_lock);
	WRITE_ONCE(cache->table[leaf->index], NULL);
	smp_store_release(place, leaf->next);
	if (leaf->next)
		leaf->next->previous = leaf->previous;
	if (cache->hand == leaf)
		cache->hand = leaf->next;
	WRITE_ONCE(cache->nr_leaves, cache->nr_leaves - 1);
	if (io_page && range < cache->nr_borrowers) {
		WRITE_ONCE(cache->borrowers[range], NULL);
		rf_arena_free(&cache->store.owner, io_page, rf_leaf_order(cache));
		atomic_add(-1, &cache->borrowed);
	}
	kfree_rcu(leaf, rcu);
}

void rf_leaves_prune(struct rf_cache *cache)
{
	unsigned long flags;

	rf_for_each_leaf(leaf, cache) {
		if (!looks_empty(leaf))
			continue;
		spin_lock_irqsave(&cache->leaves_lock, flags);
		if (take_all_pages(leaf))
			remove_leaf(cache, leaf);
		spin_unlock_irqrestore(&cache->leaves_lock, flags);
	}
}
