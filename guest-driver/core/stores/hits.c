// SPDX-License-Identifier: GPL-2.0
#include "hits.h"
#include "../map.h"
#include "cache.h"
#include "leaves.h"

/* With this bit a page may be close to the most users that it can count. */
#define CROWDED (RF_USER_MASK & ~(RF_USER_MASK >> 1))

/* The leaf that has the pages from `first` to `last`, if there is one. */
static __always_inline struct rf_leaf *leaf_of(struct rf_cache *cache, u64 window, u64 first,
					       u64 last)
{
	if (unlikely((first ^ last) >= RF_LEAF_PAGES || last >= smp_load_acquire(&cache->nr_pages)))
		return NULL;
	return rf_leaf_find(cache, first, window);
}

static __always_inline u64 address_in(const struct rf_leaf *leaf, u64 phys)
{
	return (leaf->io_page << PAGE_SHIFT) + phys % (RF_LEAF_PAGES * PAGE_SIZE);
}

static __always_inline bool add_user(struct rf_cache *cache, atomic_t *state)
{
	int old = atomic_read(state);

	if ((old & (RF_PHASE_MASK | CROWDED)) != RF_LIVE ||
	    !atomic_try_cmpxchg(state, &old, (old + RF_USER_ONE) & ~RF_AGE_MASK))
		return false;
	if (old < RF_USER_ONE) {
		this_cpu_add(*cache->busy, 1);
		if (unlikely(old & RF_QUEUED))
			this_cpu_add(cache->store.counters->take_backs, 1);
	}
	return true;
}

/* The long way, for some of a buffer's pages. */
static noinline void give_back(struct rf_store *store, u64 address, u64 pages)
{
	if (pages)
		rf_store_unmap_in_txn(store, address & -PAGE_SIZE, pages * PAGE_SIZE, true);
}

static noinline u64 add_users(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
			      u64 dma_mask, u32 traits)
{
	struct rf_cache *cache = rf_cache_of(stores[RF_ROLE_CACHE]);
	u64 first = phys >> PAGE_SHIFT, last = (phys + size - 1) >> PAGE_SHIFT, page;
	struct rf_leaf *leaf = leaf_of(cache, access - 1, first, last);

	if (!leaf || !size || address_in(leaf, phys) + size - 1 > dma_mask)
		return rf_map_plain(stores, phys, size, access, dma_mask, traits);
	for (page = first; page <= last; page++) {
		if (unlikely(!add_user(cache, &leaf->states[page % RF_LEAF_PAGES]))) {
			give_back(&cache->store, address_in(leaf, phys), page - first);
			return rf_map_plain(stores, phys, size, access, dma_mask, traits);
		}
	}
	return rf_store_hold_plain(&cache->store, address_in(leaf, phys), access);
}

/* The address of a buffer that lies within a page, or 0 if it has to go the long way. */
static __always_inline u64 hit_page(struct rf_cache *cache, u64 phys, u64 size, u32 access,
				    u64 dma_mask)
{
	u64 page = phys >> PAGE_SHIFT, address;
	struct rf_leaf *leaf = leaf_of(cache, access - 1, page, page);

	if (unlikely(!leaf))
		return 0;
	address = address_in(leaf, phys);
	if (likely(address + size <= dma_mask && add_user(cache, &leaf->states[page % RF_LEAF_PAGES])))
		return address;
	return 0;
}

/* Most buffers lie within a page, and get code without a loop. */
u64 rf_cache_map_plain(struct rf_store *const *stores, u64 phys, u64 size, u32 access, u64 dma_mask,
		       u32 traits)
{
	struct rf_cache *cache = rf_cache_of(stores[RF_ROLE_CACHE]);
	u64 address;

	if (phys % PAGE_SIZE + size > PAGE_SIZE)
		return add_users(stores, phys, size, access, dma_mask, traits);
	address = hit_page(cache, phys, size, access, dma_mask);
	if (likely(address))
		return rf_store_hold_plain(&cache->store, address, access);
	return rf_map_plain(stores, phys, size, access, dma_mask, traits);
}

u64 rf_cache_map_hit_first(struct rf_store *const *stores, struct rf_txn *txn,
			   const struct rf_map_request *request, const struct rf_segment *segment)
{
	struct rf_cache *cache = rf_cache_of(stores[RF_ROLE_CACHE]);
	u64 address = 0;

	if (segment->size && segment->phys % PAGE_SIZE + segment->size <= PAGE_SIZE)
		address = hit_page(cache, segment->phys, segment->size, request->access, request->dma_mask);
	if (likely(address))
		return rf_store_hold(&cache->store, address);
	return rf_cache_map(stores, txn, request, segment);
}

/* False if the page would have to join a flush queue. */
static __always_inline bool drop_user(struct rf_cache *cache, atomic_t *state, bool keeps)
{
	int old = atomic_read(state), new = old - RF_USER_ONE;

	if (new < 0 || (!keeps && new < RF_USER_ONE && !(new & RF_QUEUED)) ||
	    !atomic_try_cmpxchg(state, &old, new))
		return false;
	if (new < RF_USER_ONE)
		this_cpu_add(*cache->busy, -1);
	return true;
}

/* The leaf that has a buffer's pages at their identity addresses, if there is one. */
static __always_inline struct rf_leaf *leaf_at(struct rf_cache *cache, u64 io_page, u32 pages)
{
	unsigned int shift = cache->store.domain->space.window_shift;
	u64 window = io_page >> shift, first = io_page - (window << shift);

	/* Window 0 has the borrowed addresses. */
	if (unlikely(!window))
		return NULL;
	return leaf_of(cache, window - (READ_ONCE(cache->first_page) >> shift), first,
		       first + pages - 1);
}

static noinline void drop_users(struct rf_store *store, u64 address, u64 size)
{
	u32 left = rf_pages_of(address, size);
	struct rf_cache *cache = rf_cache_of(store);
	u64 io_page = address >> PAGE_SHIFT;
	struct rf_leaf *leaf = leaf_at(cache, io_page, left);
	bool keeps = rf_cache_keeps_idle(cache);

	if (leaf) {
		atomic_t *state = &leaf->states[io_page % RF_LEAF_PAGES];

		while (drop_user(cache, state++, keeps))
			if (!--left)
				return;
	}
	give_back(store, (io_page + rf_pages_of(address, size) - left) << PAGE_SHIFT, left);
}

/* Unmaps a buffer that lies within a page. False if it has to go the long way. */
static __always_inline bool drop_page(struct rf_cache *cache, u64 address)
{
	u64 io_page = address >> PAGE_SHIFT;
	struct rf_leaf *leaf = leaf_at(cache, io_page, 1);

	return likely(leaf && drop_user(cache, &leaf->states[io_page % RF_LEAF_PAGES],
					rf_cache_keeps_idle(cache)));
}

void rf_cache_unmap_one(struct rf_store *store, u64 address, u64 size, bool skip_sync)
{
	if (address % PAGE_SIZE + size > PAGE_SIZE)
		return drop_users(store, address, size);
	if (!drop_page(rf_cache_of(store), address))
		give_back(store, address, 1);
}

void rf_cache_unmap_hit_first(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size,
			      bool skip_sync)
{
	struct rf_cache *cache = rf_cache_of(store);

	/*
	 * A failed transaction takes back pages that the host has refused, which only the long way
	 * clears. A cache without a limit keeps nothing, so most of its pages go that way too.
	 */
	if (txn->error || !READ_ONCE(cache->limit) || address % PAGE_SIZE + size > PAGE_SIZE ||
	    !drop_page(cache, address))
		rf_cache_unmap(store, txn, address, size);
}
