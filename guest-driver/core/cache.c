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
	unsigned int order = rf_leaf_order(cache);
	u64 io_page;

	/* Half of the device's addresses stay free for mappings outside the cache. */
	limit = min_t(u64, limit, (cache->nr_borrowers << order) - 1);
	if ((u64)atomic_read(&cache->borrowed) >= (limit >> order) / 2)
		return false;
	io_page = rf_arena_alloc(&cache->domain->arena, order, limit);
	if (!io_page)
		return false;

	WRITE_ONCE(cache->borrowers[io_page >> order], leaf);
	if (cmpxchg(&leaf->io_page, 0, io_page)) {
		WRITE_ONCE(cache->borrowers[io_page >> order], NULL);
		rf_arena_free(&cache->domain->arena, io_page, order);
	} else {
		atomic_add(1, &cache->borrowed);
	}
	return true;
}

/* The caller has moved the page to MAPPING. */
static bool queue_map(struct rf_txn *txn, struct rf_leaf *leaf, u64 granule,
		      const struct rf_span *span)
{
	atomic_t *state = &leaf->states[granule % RF_LEAF_PAGES];
	struct rf_cache *cache = txn->domain->cache;
	struct rf_span whole = {
		.pfn = granule << cache->granule_order,
		.pages = 1U << cache->granule_order,
		.access = span->access,
	};

	if (!smp_load_acquire(&leaf->io_page) && !borrow_addresses(cache, leaf, span->limit)) {
		atomic_set_release(state, RF_ABSENT);
		return false;
	}
	rf_txn_add(txn, RINGFENCE_OP_MAP, rf_slot_page(cache, leaf, granule % RF_LEAF_PAGES), &whole,
		   state);
	rf_cache_account(cache, 1);
	rf_count(txn->domain->link, pages_mapped, whole.pages);
	return true;
}

/* Then a buffer had better have a mapping of its own than a large granule. */
static bool is_short_of_room(struct rf_txn *txn)
{
	struct rf_cache *cache = txn->domain->cache;

	return cache->granule_order &&
	       (txn->is_retry || (u32)atomic_read(&cache->mapped) > cache->cap);
}

static bool get_page_mapping(struct rf_txn *txn, struct rf_leaf *leaf, u64 granule,
			     const struct rf_span *span)
{
	atomic_t *state = &leaf->states[granule % RF_LEAF_PAGES];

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
			if (is_short_of_room(txn) || !rf_txn_reserve(txn))
				return false;
			if (atomic_try_cmpxchg(state, &old, RF_MAPPING | RF_USER_ONE))
				return queue_map(txn, leaf, granule, span);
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
	u64 io_page = rf_slot_page(cache, leaf, slot);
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
		rf_count(txn->domain->link, pages_unmapped, 1U << cache->granule_order);
	} else if (new & ~old & RF_QUEUED) {
		rf_flush_add(txn, io_page, 1U << cache->granule_order, state);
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

static u32 granules_of(const struct rf_cache *cache, u64 first_page, u32 pages)
{
	return ((first_page + pages - 1) >> cache->granule_order) -
	       (first_page >> cache->granule_order) + 1;
}

/* Small granules would cut a huge page into as many host mappings. */
static bool would_split_huge_page(const struct rf_cache *cache, const struct rf_span *span)
{
	return span->pages >> RF_HUGE_ORDER && !(span->pfn % BIT_ULL(RF_HUGE_ORDER)) &&
	       cache->granule_order < RF_HUGE_ORDER;
}

u64 rf_cache_map(struct rf_txn *txn, const struct rf_span *span)
{
	struct rf_cache *cache = txn->domain->cache;
	u64 identity = rf_space_identity(&txn->domain->space, cache->first_page, span->access - 1,
					 span);
	struct rf_leaf **leaves = identity ? cache->identity_leaves : cache->borrowing_leaves;
	u64 first = span->pfn >> cache->granule_order;
	u64 index = (span->access - 1) * cache->nr_granules + first;
	u64 within_leaf = BIT_ULL(rf_leaf_order(cache)) - 1;
	u32 got, count = granules_of(cache, span->pfn, span->pages);
	struct rf_leaf *leaf = NULL;

	if ((first + count) << cache->granule_order > txn->domain->link->settings.ram_pages ||
	    would_split_huge_page(cache, span))
		return rf_map_own(txn, span);
	/* Borrowed ranges are not adjacent, so a buffer has to lie within one. */
	if (!identity && first % RF_LEAF_PAGES + count > RF_LEAF_PAGES)
		return rf_map_own(txn, span);

	for (got = 0; got < count; got++) {
		struct rf_leaf **slot = &leaves[(index + got) / RF_LEAF_PAGES];
		u64 leaf_page = (identity + ((u64)got << cache->granule_order)) & ~within_leaf;

		leaf = smp_load_acquire(slot) ?: create_leaf(cache, slot, identity ? leaf_page : 0);
		if (!leaf || !get_page_mapping(txn, leaf, first + got, span))
			break;
	}
	if (got == count) {
		u64 io_page = identity ?: READ_ONCE(leaf->io_page) + (span->pfn & within_leaf);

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
	u64 granule = (io_page & (BIT_ULL(space->window_shift) - 1)) >> cache->granule_order;
	u64 window = (io_page - cache->first_page) >> space->window_shift;
	u64 range = io_page >> rf_leaf_order(cache);
	u32 count = granules_of(cache, io_page, pages);

	if (rf_space_use(space, io_page) == RF_WINDOW_CACHE)
		put_pages(txn, cache->identity_leaves, window * cache->nr_granules + granule, count);
	else if (range < cache->nr_borrowers && READ_ONCE(cache->borrowers[range]))
		put_pages(txn, &cache->borrowers[range], granule % RF_LEAF_PAGES, count);
	else
		return false;
	return true;
}

int rf_cache_create(struct rf_domain *domain, u32 cap, bool identity)
{
	struct rf_cache *cache = kzalloc(sizeof(*cache), GFP_KERNEL);
	u64 nr_leaves;

	if (!cache)
		return -ENOMEM;
	cache->domain = domain;
	cache->cap = cap;
	cache->granule_order = domain->link->settings.granule_order;
	cache->nr_granules = ALIGN(domain->space.ram_pages, BIT_ULL(rf_leaf_order(cache))) >>
			     cache->granule_order;
	if (identity)
		cache->first_page = rf_space_claim(&domain->space, RF_ACCESS_KINDS,
						   RF_WINDOW_CACHE);
	nr_leaves = RF_ACCESS_KINDS * cache->nr_granules / RF_LEAF_PAGES;
	cache->nr_borrowers = BIT_ULL(domain->space.window_shift - rf_leaf_order(cache));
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
