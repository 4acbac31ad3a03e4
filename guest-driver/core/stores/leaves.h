/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The cache's table of page states, in leaves of RF_LEAF_PAGES adjacent pages.
 *
 * A leaf's I/O address is its identity address. Where the device cannot reach that, a second leaf
 * borrows a range from the arena, and `borrowers` finds it again at unmap. A leaf with nothing
 * mapped is freed after a grace period, so a reader needs no lock.
 */
#ifndef RF_LEAVES_H
#define RF_LEAVES_H

#include "../page_state.h"
#include "../store.h"

#define RF_LEAF_ORDER 6
#define RF_LEAF_PAGES (1U << RF_LEAF_ORDER)
/* The same pages can have an identity leaf for each access, and then a borrowing one for each. */
#define RF_LEAF_KINDS (2 * RF_ACCESS_KINDS)

struct rf_leaf {
	/* Of its first page, or 0 until it has borrowed. */
	u64 io_page;
	atomic_t states[RF_LEAF_PAGES];
	struct rf_leaf *next, *previous;
	/* Where the cache's table has it. */
	u64 index;
	struct rcu_head rcu;
};

struct rf_cache {
	struct rf_store store;
	/* The most idle pages to keep, which may be 0, and the most in all for the host's limits. */
	u32 cap, most;
	/* Their sum is the pages that have users. */
	long __percpu *busy;
	unsigned int granule_order;
	/* The RAM that the table spans. Both grow, after the table. */
	u64 ram_pages;
	/* The same if the granules are the CPU's pages, and else 0. */
	u64 nr_pages;
	/* The identity windows, or 0. */
	u64 first_page;
	/* By rf_leaf_index(). Read under RCU, and written under `leaves_lock`. */
	struct rf_leaf **table;
	/* By I/O page >> rf_leaf_order(). */
	struct rf_leaf **borrowers;
	u64 nr_borrowers;
	/* Whether it has not been swept since it was tuned. */
	bool is_retuned;
	/* The leaves that the last pruning left. */
	unsigned int nr_kept;

	/* The rest is written only on a miss or an eviction. `mapped` is exact under a cap. */
	struct rf_tally mapped ____cacheline_aligned;
	/* While more is mapped, no page stays past its last user. See rf_cache_refresh_limit(). */
	u32 limit;
	atomic_t borrowed;
	/* Covers changes to what follows. Taken after a lane's lock. */
	spinlock_t leaves_lock;
	struct rf_leaf *leaves;
	unsigned int nr_leaves;
	/* Where the search for idle pages goes on. */
	struct rf_leaf *hand;
};

/* Under RCU. */
#define rf_for_each_leaf(leaf, cache) \
	for (struct rf_leaf *leaf = smp_load_acquire(&(cache)->leaves); leaf; \
	     leaf = smp_load_acquire(&leaf->next))

/* Makes the table span this RAM, as far as the windows do. It may sleep. */
int rf_leaves_span(struct rf_cache *cache, u64 ram_pages);
/* The leaf with this index, or NULL if memory is short. */
struct rf_leaf *rf_leaf_create(struct rf_cache *cache, u64 index, u64 io_page);
/* Gives a leaf addresses from the arena. The caller owns one of its pages. */
bool rf_leaf_borrow(struct rf_cache *cache, struct rf_leaf *leaf, u64 limit);
/* Goes round all leaves, one for each call. NULL if there is none. */
struct rf_leaf *rf_leaf_at_hand(struct rf_cache *cache);
/* Frees the leaves that have nothing mapped, and the addresses that they borrowed. Under RCU. */
void rf_leaves_prune(struct rf_cache *cache);

static inline struct rf_cache *rf_cache_of(struct rf_store *store)
{
	return container_of(store, struct rf_cache, store);
}

static inline u64 rf_leaf_index(u64 granule, u64 kind)
{
	return granule / RF_LEAF_PAGES * RF_LEAF_KINDS + kind;
}

static inline struct rf_leaf *rf_leaf_find(struct rf_cache *cache, u64 granule, u64 kind)
{
	return smp_load_acquire(&smp_load_acquire(&cache->table)[rf_leaf_index(granule, kind)]);
}

/* Of the I/O pages that a leaf spans. */
static inline unsigned int rf_leaf_order(const struct rf_cache *cache)
{
	return RF_LEAF_ORDER + cache->granule_order;
}

static inline u64 rf_slot_page(const struct rf_cache *cache, struct rf_leaf *leaf,
			       unsigned int slot)
{
	return READ_ONCE(leaf->io_page) + ((u64)slot << cache->granule_order);
}

static inline u32 rf_cache_mapped(struct rf_cache *cache)
{
	return atomic_read(&cache->mapped.total);
}

/* Whether a page stays mapped when its last user goes. */
static inline bool rf_cache_keeps_idle(struct rf_cache *cache)
{
	u32 limit = READ_ONCE(cache->limit);

	return limit && rf_cache_mapped(cache) <= limit;
}

static inline bool rf_cache_is_over_limit(struct rf_cache *cache)
{
	return rf_cache_mapped(cache) > READ_ONCE(cache->limit);
}

#endif
