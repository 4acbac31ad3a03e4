// SPDX-License-Identifier: GPL-2.0
#include "cache.h"
#include "eviction.h"
#include "flush.h"
#include "page_state.h"

static struct rf_leaf *create_leaf(struct rf_cache *cache, struct rf_leaf **slot, u64 io_page)
{
	struct rf_leaf *leaf = kzalloc(sizeof(*leaf), GFP_ATOMIC | __GFP_NOWARN), *other;

	if (!leaf)
		return NULL;
	leaf->io_page = io_page;
	other = cmpxchg(slot, NULL, leaf);
	if (other) {
		kfree(leaf);
		return other;
	}
	do
		leaf->next = READ_ONCE(cache->leaves);
	while (cmpxchg(&cache->leaves, leaf->next, leaf) != leaf->next);
	return leaf;
}

/* The caller owns one of the leaf's pages. */
static bool borrow_addresses(struct rf_cache *cache, struct rf_leaf *leaf, u64 limit)
{
	u64 io_page;

	/* Half of the device's addresses stay free for mappings outside the cache. */
	limit = min_t(u64, limit, cache->nr_borrowers * RF_LEAF_PAGES - 1);
	if ((u64)atomic_read(&cache->borrowed) >= limit / RF_LEAF_PAGES / 2)
		return false;
	io_page = rf_arena_alloc(&cache->domain->arena, RF_LEAF_ORDER, limit);
	if (!io_page)
		return false;

	WRITE_ONCE(cache->borrowers[io_page / RF_LEAF_PAGES], leaf);
	if (cmpxchg(&leaf->io_page, 0, io_page)) {
		WRITE_ONCE(cache->borrowers[io_page / RF_LEAF_PAGES], NULL);
		rf_arena_free(&cache->domain->arena, io_page, RF_LEAF_ORDER);
	} else {
		atomic_add(1, &cache->borrowed);
	}
	return true;
}

/* The caller has moved the page to MAPPING. */
static bool queue_map(struct rf_txn *txn, struct rf_leaf *leaf, u64 pfn, const struct rf_span *span)
{
	struct rf_span page = { .pfn = pfn, .pages = 1, .access = span->access };
	atomic_t *state = &leaf->states[pfn % RF_LEAF_PAGES];
	struct rf_cache *cache = txn->domain->cache;

	if (!smp_load_acquire(&leaf->io_page) && !borrow_addresses(cache, leaf, span->limit)) {
		atomic_set_release(state, RF_ABSENT);
		return false;
	}
	rf_txn_add(txn, RINGFENCE_OP_MAP, READ_ONCE(leaf->io_page) + pfn % RF_LEAF_PAGES, &page,
		   state);
	rf_cache_account(cache, 1);
	rf_count(txn->domain->link, pages_mapped, 1);
	return true;
}

static bool get_page_mapping(struct rf_txn *txn, struct rf_leaf *leaf, u64 pfn,
			     const struct rf_span *span)
{
	atomic_t *state = &leaf->states[pfn % RF_LEAF_PAGES];

	for (;;) {
		int old = atomic_read(state), phase = old & RF_PHASE_MASK;

		if (phase == RF_LIVE || (phase == RF_MAPPING && rf_txn_awaits(txn, state))) {
			if ((old & RF_USER_MASK) == RF_USER_MASK)
				return false;
			if (!atomic_try_cmpxchg(state, &old, (old + RF_USER_ONE) & ~RF_AGE_MASK))
				continue;
			if ((old & (RF_QUEUED | RF_USER_MASK)) == RF_QUEUED)
				rf_count(txn->domain->link, take_backs, 1);
			return true;
		}
		if (phase == RF_ABSENT) {
			rf_evict_if_full(txn);
			if (!rf_txn_reserve(txn))
				return false;
			if (atomic_try_cmpxchg(state, &old, RF_MAPPING | RF_USER_ONE))
				return queue_map(txn, leaf, pfn, span);
			continue;
		}
		/* Its owner may be waiting for one of our pages. */
		rf_txn_commit(txn);
		if (txn->error)
			return false;
		cpu_relax();
	}
}

static void put_page_mapping(struct rf_txn *txn, struct rf_leaf *leaf, unsigned int slot)
{
	struct rf_cache *cache = txn->domain->cache;
	bool keep = cache->cap && (u32)atomic_read(&cache->mapped) <= cache->cap;
	u64 io_page = READ_ONCE(leaf->io_page) + slot;
	atomic_t *state = &leaf->states[slot];
	int old = atomic_read(state), new;

	do {
		if (WARN_ONCE(!(old & RF_USER_MASK), "ringfence: unmap of a page without users\n"))
			return;
		new = old - RF_USER_ONE;
		if (new == RF_FAILED)
			new = RF_ABSENT;
		else if (!(new & RF_USER_MASK) && !keep)
			new |= RF_QUEUED;
	} while (!atomic_try_cmpxchg(state, &old, new));

	if (new == RF_ABSENT) {
		rf_cache_account(cache, -1);
		rf_count(txn->domain->link, pages_unmapped, 1);
	} else if (new & ~old & RF_QUEUED) {
		rf_flush_add(txn, io_page, 1, state);
		if (cache->cap)
			rf_count(txn->domain->link, evictions, 1);
	}
}

static void put_pages(struct rf_txn *txn, struct rf_leaf **leaves, u64 index, u32 pages)
{
	for (u64 i = index; i < index + pages; i++) {
		struct rf_leaf *leaf = smp_load_acquire(&leaves[i / RF_LEAF_PAGES]);

		if (!WARN_ONCE(!leaf, "ringfence: unmap of an address that was never mapped\n"))
			put_page_mapping(txn, leaf, i % RF_LEAF_PAGES);
	}
}

u64 rf_cache_map(struct rf_txn *txn, const struct rf_span *span)
{
	const struct rf_space *space = &txn->domain->space;
	struct rf_cache *cache = txn->domain->cache;
	u64 identity = rf_space_identity(space, cache->first_page, span->access - 1, span);
	struct rf_leaf **leaves = identity ? cache->identity_leaves : cache->borrowing_leaves;
	u64 index = (span->access - 1) * space->ram_pages + span->pfn;
	struct rf_leaf *leaf = NULL;
	u32 got;

	/* Borrowed ranges are not adjacent, so a buffer has to lie within one. */
	if (!identity && (span->pfn + span->pages > space->ram_pages ||
			  span->pfn % RF_LEAF_PAGES + span->pages > RF_LEAF_PAGES))
		return rf_map_own(txn, span);

	for (got = 0; got < span->pages; got++) {
		struct rf_leaf **slot = &leaves[(index + got) / RF_LEAF_PAGES];
		u64 leaf_page = identity ? (identity + got) & ~(u64)(RF_LEAF_PAGES - 1) : 0;

		leaf = smp_load_acquire(slot) ?: create_leaf(cache, slot, leaf_page);
		if (!leaf || !get_page_mapping(txn, leaf, span->pfn + got, span))
			break;
	}
	if (got == span->pages) {
		u64 io_page = identity ?: READ_ONCE(leaf->io_page) + span->pfn % RF_LEAF_PAGES;

		/* The leaf may have borrowed for a device with a wider mask. */
		if (io_page + span->pages - 1 <= span->limit)
			return io_page;
	}

	rf_txn_commit(txn);
	put_pages(txn, leaves, index, got);
	return rf_map_own(txn, span);
}

bool rf_cache_unmap(struct rf_txn *txn, u64 io_page, u32 pages)
{
	const struct rf_space *space = &txn->domain->space;
	struct rf_cache *cache = txn->domain->cache;
	u64 range = io_page / RF_LEAF_PAGES;

	if (rf_space_use(space, io_page) == RF_WINDOW_CACHE)
		put_pages(txn, cache->identity_leaves,
			  rf_space_index(space, cache->first_page, io_page), pages);
	else if (range < cache->nr_borrowers && READ_ONCE(cache->borrowers[range]))
		put_pages(txn, &cache->borrowers[range], io_page % RF_LEAF_PAGES, pages);
	else
		return false;
	return true;
}

int rf_cache_create(struct rf_domain *domain, u32 cap, bool identity)
{
	u64 nr_leaves = RF_ACCESS_KINDS * domain->space.ram_pages / RF_LEAF_PAGES;
	struct rf_cache *cache = kzalloc(sizeof(*cache), GFP_KERNEL);

	if (!cache)
		return -ENOMEM;
	cache->domain = domain;
	cache->cap = cap;
	if (identity)
		cache->first_page = rf_space_claim(&domain->space, RF_ACCESS_KINDS,
						   RF_WINDOW_CACHE);
	cache->nr_borrowers = BIT_ULL(domain->space.window_shift) / RF_LEAF_PAGES;
	cache->identity_leaves = kvcalloc(nr_leaves, sizeof(struct rf_leaf *), GFP_KERNEL);
	cache->borrowing_leaves = kvcalloc(nr_leaves, sizeof(struct rf_leaf *), GFP_KERNEL);
	cache->borrowers = kvcalloc(cache->nr_borrowers, sizeof(struct rf_leaf *), GFP_KERNEL);
	domain->cache = cache;
	return cache->identity_leaves && cache->borrowing_leaves && cache->borrowers ? 0 : -ENOMEM;
}

void rf_cache_destroy(struct rf_cache *cache)
{
	if (!cache)
		return;
	while (cache->leaves) {
		struct rf_leaf *leaf = cache->leaves;

		cache->leaves = leaf->next;
		kfree(leaf);
	}
	kvfree(cache->identity_leaves);
	kvfree(cache->borrowing_leaves);
	kvfree(cache->borrowers);
	kfree(cache);
}
