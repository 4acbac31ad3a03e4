/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Mappings that buffers share: one for each page and access, counted by its users. A page of the
 * cache is one granule, which may be many of the CPU's.
 *
 * Page states stand in leaves of RF_LEAF_PAGES adjacent pages. A leaf's I/O address is its
 * identity address. Where the device cannot reach that, a second leaf borrows a range from the
 * arena, and `borrowers` finds it again at unmap. Leaves last as long as the cache, so a reader
 * needs neither a lock nor RCU.
 */
#ifndef RF_CACHE_H
#define RF_CACHE_H

#include "txn.h"

#define RF_LEAF_ORDER 6
#define RF_LEAF_PAGES (1U << RF_LEAF_ORDER)

struct rf_leaf {
	/* Of its first page, or 0. Fixed while any of its pages is not ABSENT. */
	u64 io_page;
	struct rf_leaf *next;
	atomic_t states[RF_LEAF_PAGES];
};

struct rf_cache {
	struct rf_domain *domain;
	/* The most pages to keep mapped; 0 keeps none past their last user. */
	u32 cap;
	unsigned int granule_order;
	/* The granules of RAM, in whole leaves. */
	u64 nr_granules;
	/* The identity windows, or 0. */
	u64 first_page;
	/* Both by access, and then by the leaf's place in RAM. */
	struct rf_leaf **identity_leaves, **borrowing_leaves;
	/* By I/O page >> rf_leaf_order(). */
	struct rf_leaf **borrowers;
	u64 nr_borrowers;

	/* The rest is written only on a miss or an eviction. */
	atomic_t mapped ____cacheline_aligned;
	atomic_t borrowed;
	struct rf_leaf *leaves;
	/* Where the search for idle pages goes on. */
	struct rf_leaf *hand;
};

/* Gives the domain its cache. Without `identity`, every leaf borrows. */
int rf_cache_create(struct rf_domain *domain, u32 cap, bool identity);
void rf_cache_destroy(struct rf_cache *cache);

/* The span's first I/O page, or 0 with txn->error set. */
u64 rf_cache_map(struct rf_txn *txn, const struct rf_span *span);
/* False if the address is not the cache's. */
bool rf_cache_unmap(struct rf_txn *txn, u64 io_page, u32 pages);

/* Of the I/O pages that a leaf spans. */
static inline unsigned int rf_leaf_order(const struct rf_cache *cache)
{
	return RF_LEAF_ORDER + cache->granule_order;
}

static inline u64 rf_slot_page(const struct rf_cache *cache, struct rf_leaf *leaf, unsigned int slot)
{
	return READ_ONCE(leaf->io_page) + ((u64)slot << cache->granule_order);
}

/* Only a cache with a cap pays for counting, on a line that all vCPUs write. */
static inline void rf_cache_account(struct rf_cache *cache, int pages)
{
	if (cache->cap)
		atomic_add(pages, &cache->mapped);
}

#endif
