// SPDX-License-Identifier: GPL-2.0
#include "cache.h"
#include "eviction.h"
#include "hits.h"
#include "own.h"

/* Empty leaves are freed at each aging, and sooner if there are this many more than expected. */
#define SPARE_LEAVES 256

/* The caller has moved the page to MAPPING. */
static bool queue_map(struct rf_cache *cache, struct rf_txn *txn, struct rf_leaf *leaf, u64 granule,
		      const struct rf_span *span)
{
	unsigned int slot = granule % RF_LEAF_PAGES;
	atomic_t *state = &leaf->states[slot];
	struct rf_span whole = {
		.pfn = granule << cache->granule_order,
		.pages = 1U << cache->granule_order,
		.access = span->access,
	};

	if (!smp_load_acquire(&leaf->io_page) && !rf_leaf_borrow(cache, leaf, span->limit)) {
		atomic_set_release(state, RF_ABSENT);
		return false;
	}
	rf_txn_add(txn, RINGFENCE_OP_MAP, rf_slot_page(cache, leaf, slot), &whole, state);
	rf_tally_add(&cache->mapped, 1);
	this_cpu_add(*cache->busy, 1);
	rf_count(txn->domain->link, pages_mapped, whole.pages);
	return true;
}

/* Where room is short, a buffer had better have a mapping of its own than a large granule. */
static bool is_short_of_room(struct rf_cache *cache, struct rf_txn *txn)
{
	return cache->granule_order && (txn->is_retry || rf_cache_is_over_limit(cache));
}

static __always_inline bool get_page_mapping(struct rf_cache *cache, struct rf_txn *txn,
					     struct rf_leaf *leaf, u64 granule,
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
			if (old & RF_USER_MASK)
				return true;
			this_cpu_add(*cache->busy, 1);
			if (old & RF_QUEUED)
				rf_count(txn->domain->link, take_backs, 1);
			return true;
		}
		if (phase == RF_ABSENT) {
			rf_evict_if_full(cache, txn);
			if (is_short_of_room(cache, txn) || !rf_txn_reserve(txn))
				return false;
			if (atomic_try_cmpxchg(state, &old, RF_MAPPING | RF_USER_ONE))
				return queue_map(cache, txn, leaf, granule, span);
			continue;
		}
		if (phase == RF_GONE)
			return false;
		/* The page's owner may be waiting for one of our pages. */
		rf_txn_commit(txn);
		if (txn->error)
			return false;
		cpu_relax();
	}
}

static void put_page_mapping(struct rf_cache *cache, struct rf_txn *txn, struct rf_leaf *leaf,
			     unsigned int slot)
{
	bool keep = rf_cache_keeps_idle(cache);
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

	if (new & RF_USER_MASK)
		return;
	this_cpu_add(*cache->busy, -1);
	if (new == RF_ABSENT) {
		rf_tally_add(&cache->mapped, -1);
		rf_count(txn->domain->link, pages_unmapped, 1U << cache->granule_order);
	} else if (new & ~old & RF_QUEUED) {
		rf_flush_add(txn, rf_slot_page(cache, leaf, slot), 1U << cache->granule_order,
			     state, &cache->mapped);
		if (READ_ONCE(cache->limit))
			rf_count(txn->domain->link, evictions, 1);
	}
}

static void put_in_leaf(struct rf_cache *cache, struct rf_txn *txn, struct rf_leaf *leaf, u64 granule)
{
	if (!WARN_ONCE(!leaf, "ringfence: unmap of an address that was never mapped\n"))
		put_page_mapping(cache, txn, leaf, granule % RF_LEAF_PAGES);
}

static void put_pages(struct rf_cache *cache, struct rf_txn *txn, u64 kind, u64 first, u32 count)
{
	for (u64 granule = first; granule < first + count; granule++)
		put_in_leaf(cache, txn, rf_leaf_find(cache, granule, kind), granule);
}

static u32 granules_of(const struct rf_cache *cache, u64 first_page, u32 pages)
{
	return ((first_page + pages - 1) >> cache->granule_order) -
	       (first_page >> cache->granule_order) + 1;
}

/* Small granules would cut a huge page, or a part of a registration, into as many mappings. */
static bool is_too_long(const struct rf_cache *cache, const struct rf_span *span)
{
	return span->pages >> RF_HUGE_ORDER && cache->granule_order < RF_HUGE_ORDER;
}

/* The address, or 0 if the buffer needs a mapping of its own. */
static u64 share(struct rf_store *store, struct rf_txn *txn, const struct rf_map_request *request,
		 const struct rf_segment *segment)
{
	const struct rf_space *space = &store->domain->space;
	struct rf_span span = rf_span_of(request, segment);
	struct rf_cache *cache = rf_cache_of(store);
	u64 identity = rf_space_identity(space, smp_load_acquire(&cache->first_page),
					 span.access - 1, &span);
	u64 kind = span.access - 1 + (identity ? 0 : RF_ACCESS_KINDS);
	u64 first = span.pfn >> cache->granule_order;
	u64 within_leaf = BIT_ULL(rf_leaf_order(cache)) - 1;
	u32 got, count = granules_of(cache, span.pfn, span.pages);
	struct rf_leaf *leaf = NULL;

	if ((first + count) << cache->granule_order > smp_load_acquire(&cache->ram_pages) ||
	    is_too_long(cache, &span))
		return 0;
	/* Borrowed ranges are not adjacent, so a buffer has to lie within one. */
	if (!identity && first % RF_LEAF_PAGES + count > RF_LEAF_PAGES)
		return 0;

	for (got = 0; got < count; got++) {
		leaf = rf_leaf_find(cache, first + got, kind);
		if (!leaf) {
			u64 io_page = identity + ((u64)got << cache->granule_order);

			leaf = rf_leaf_create(cache, rf_leaf_index(first + got, kind),
					      identity ? io_page & ~within_leaf : 0);
		}
		if (!leaf || !get_page_mapping(cache, txn, leaf, first + got, &span))
			break;
	}
	if (got == count) {
		u64 io_page = identity ?: READ_ONCE(leaf->io_page) + (span.pfn & within_leaf);

		/* The leaf may have borrowed for a device with a wider mask. */
		if (io_page + span.pages - 1 <= span.limit)
			return rf_store_hold(store, rf_address_in(io_page, segment));
	}

	rf_txn_commit(txn);
	put_pages(cache, txn, kind, first, got);
	return 0;
}

u64 rf_cache_map(struct rf_store *const *stores, struct rf_txn *txn,
		 const struct rf_map_request *request, const struct rf_segment *segment)
{
	return share(stores[RF_ROLE_CACHE], txn, request, segment) ?:
	       rf_own_map(stores[RF_ROLE_OWN], txn, request, segment);
}

void rf_cache_unmap(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size)
{
	unsigned int shift = store->domain->space.window_shift;
	struct rf_cache *cache = rf_cache_of(store);
	u64 io_page = address >> PAGE_SHIFT;
	u64 first = (io_page & (BIT_ULL(shift) - 1)) >> cache->granule_order;
	u32 count = granules_of(cache, io_page, rf_pages_of(address, size));

	if (!(io_page >> shift)) {
		struct rf_leaf *leaf = smp_load_acquire(&cache->borrowers[io_page >> rf_leaf_order(cache)]);

		for (u32 i = 0; i < count; i++)
			put_in_leaf(cache, txn, leaf, first + i);
	} else if (!WARN_ONCE((first + count) << cache->granule_order > smp_load_acquire(&cache->ram_pages),
			      "ringfence: unmap of an address past RAM\n")) {
		put_pages(cache, txn, (io_page - READ_ONCE(cache->first_page)) >> shift, first, count);
	}
}

static void cache_forget(struct rf_store *store, struct rf_range pages)
{
	rf_evict_range(rf_cache_of(store), pages);
}

static int cache_grow(struct rf_store *store, u64 ram_pages)
{
	return rf_leaves_span(rf_cache_of(store), ram_pages);
}

static void cache_reclaim(struct rf_store *store)
{
	struct rf_cache *cache = rf_cache_of(store);

	if (READ_ONCE(cache->cap))
		rf_evict_all(cache);
	rf_flush_all(store->domain);
	if (atomic_read(&cache->borrowed))
		rf_leaves_prune(cache);
}

/* If a narrow host has none left now, they may come free when another store goes. */
static void claim_windows(struct rf_cache *cache)
{
	struct rf_space *space = &cache->store.domain->space;

	if (!cache->first_page)
		smp_store_release(&cache->first_page,
				  rf_space_claim(space, &cache->store.owner, RF_ACCESS_KINDS));
}

static void cache_sweep(struct rf_store *store, bool ages)
{
	struct rf_cache *cache = rf_cache_of(store);

	if (!store->is_retired)
		claim_windows(cache);
	if (cache->is_retuned && cache->cap)
		rf_tally_sum(&cache->mapped);
	rcu_read_lock();
	if (cache->cap) {
		rf_evict_surplus(cache, ages);
	} else if (cache->is_retuned) {
		/* A miss may have set it once more, by the old cap. */
		WRITE_ONCE(cache->limit, 0);
		rf_evict_all(cache);
	}
	if (ages || READ_ONCE(cache->nr_leaves) > 2 * cache->nr_kept + SPARE_LEAVES) {
		rf_leaves_prune(cache);
		cache->nr_kept = READ_ONCE(cache->nr_leaves);
	}
	rcu_read_unlock();
	cache->is_retuned = false;
}

static void cache_tune(struct rf_store *store, const struct rf_store_use *use,
		       const struct rf_settings *settings)
{
	u32 cap = use && use->keeps_idle ? settings->cache_granules : 0;
	struct rf_cache *cache = rf_cache_of(store);

	cache->is_retuned |= cap != cache->cap;
	WRITE_ONCE(cache->mapped.is_exact, cap);
	WRITE_ONCE(cache->most, cap ? settings->most_granules : 0);
	WRITE_ONCE(cache->cap, cap);
	rf_cache_refresh_limit(cache);
}

static int cache_start(struct rf_store *store, const struct rf_settings *settings)
{
	const struct rf_space *space = &store->domain->space;
	struct rf_cache *cache = rf_cache_of(store);

	spin_lock_init(&cache->leaves_lock);
	cache->granule_order = settings->granule_order;
	claim_windows(cache);
	cache->nr_borrowers = space->arena_pages >> rf_leaf_order(cache);
	cache->borrowers = kvcalloc(cache->nr_borrowers, sizeof(struct rf_leaf *), GFP_KERNEL);
	cache->mapped.unsummed = alloc_percpu(long);
	cache->busy = alloc_percpu(long);
	if (!cache->borrowers || !cache->mapped.unsummed || !cache->busy)
		return -ENOMEM;
	return rf_leaves_span(cache, settings->ram_pages);
}

static void cache_stop(struct rf_store *store)
{
	struct rf_cache *cache = rf_cache_of(store);

	while (cache->leaves) {
		struct rf_leaf *leaf = cache->leaves;

		cache->leaves = leaf->next;
		kfree(leaf);
	}
	kvfree(cache->table);
	kvfree(cache->borrowers);
	free_percpu(cache->mapped.unsummed);
	free_percpu(cache->busy);
}

const struct rf_store_ops rf_cache = {
	.size = sizeof(struct rf_cache),
	.maps_granules = true,
	.shape = rf_granule_shape,
	.start = cache_start,
	.tune = cache_tune,
	.sweep = cache_sweep,
	.grow = cache_grow,
	.stop = cache_stop,
	.unmap = rf_cache_unmap_hit_first,
	.unmap_one = rf_cache_unmap_one,
	.reclaim = cache_reclaim,
	.forget = cache_forget,
};
