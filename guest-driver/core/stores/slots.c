// SPDX-License-Identifier: GPL-2.0
#include "slots.h"
#include "chunks.h"
#include "spares.h"

/* The eighths of the host's limits that one direction's chunks may come to. */
#define DIRECTION_EIGHTHS 6

/* NULL with txn->error set. */
static struct rf_chunk *grow(struct rf_pools *pools, struct rf_txn *txn, u64 size, u32 access,
			     u64 limit)
{
	u32 share = READ_ONCE(pools->most) / 8 * DIRECTION_EIGHTHS;
	struct rf_chunk *chunk = NULL;

	if ((u32)atomic_read(&pools->pages_by_access[access - 1]) + rf_chunk_pages(size) <= share)
		chunk = rf_chunk_create(pools, txn, size, access, limit, true);
	else
		rf_note_lack(txn->domain, RF_LACKS_ROOM);
	if (chunk)
		atomic_add(chunk->pages, &pools->pages_by_access[access - 1]);
	else if (txn->error != -EIO)
		chunk = rf_spare_take(pools, size, access, limit);
	txn->error = chunk ? 0 : txn->error ?: -ENOMEM;
	return chunk;
}

static void give_back(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk)
{
	if (chunk->is_spare)
		return rf_spare_give(pools, chunk);
	atomic_add(-(int)chunk->pages, &pools->pages_by_access[chunk->access - 1]);
	rf_count(txn->domain->link, evictions, rf_chunk_is_pooled(chunk) ? chunk->pages : 0);
	rf_chunk_destroy(pools, txn, chunk);
}

u64 rf_slot_take(struct rf_pools *pools, struct rf_txn *txn, const struct rf_map_request *request,
		 u64 size)
{
	unsigned int shift = rf_slot_shift_for(size), lane = rf_txn_lane(txn)->index, slot = 0;
	u64 limit = request->dma_mask >> PAGE_SHIFT;
	struct rf_chunk **place, *chunk;
	struct rf_pool *pool;

	if (shift > RF_LARGEST_SLOT_SHIFT) {
		chunk = grow(pools, txn, size, request->access, limit);
		return chunk ? chunk->io_page << PAGE_SHIFT : 0;
	}

	pool = rf_pool_of(pools, lane, request->access, shift);
	chunk = rf_slot_at_hand(pool, limit, &slot);
	/* That has left out the spares, and what follows them. */
	for (place = &pool->first; !chunk && *place; place = &(*place)->next)
		if (rf_slot_claim(*place, limit, &slot))
			chunk = *place;
	if (!chunk) {
		chunk = grow(pools, txn, BIT_ULL(shift), request->access, limit);
		if (!chunk)
			return 0;
		smp_store_release(place, chunk);
		if (!chunk->is_spare)
			smp_store_release(&pool->latest, chunk);
	}
	return (chunk->io_page << PAGE_SHIFT) + ((u64)slot << shift);
}

void rf_slot_give(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk, u64 address)
{
	if (rf_chunk_is_pooled(chunk))
		rf_slot_free(chunk, rf_chunk_offset(chunk, address) >> chunk->slot_shift);
	else
		give_back(pools, txn, chunk);
}

#define for_each_pool(pool, lane, all) \
	for (unsigned int lane = 0; lane < (all)->store.domain->link->nr_lanes; lane++) \
		for (struct rf_pool *pool = (all)->lanes[lane].pools; \
		     pool < (all)->lanes[lane].pools + RF_POOLS_PER_LANE; pool++)

/* In place of an age: chunks go even if buffers are in them. */
#define IN_USE_TOO UINT_MAX

static bool is_empty(struct rf_chunk *chunk)
{
	return smp_load_acquire(&chunk->free) == rf_chunk_all_slots(chunk);
}

static u32 busy_pages(struct rf_pool *pool)
{
	u32 pages = 0;

	for (struct rf_chunk *chunk = smp_load_acquire(&pool->first); chunk && !chunk->is_spare;
	     chunk = smp_load_acquire(&chunk->next))
		pages += is_empty(chunk) ? 0 : chunk->pages;
	return pages;
}

u32 rf_pools_busy_pages(struct rf_pools *pools)
{
	u32 pages = 0;

	rcu_read_lock();
	for_each_pool(pool, lane, pools)
		pages += busy_pages(pool);
	rcu_read_unlock();
	return pages;
}

static bool is_writable(struct rf_pools *pools, unsigned int lane, const struct rf_pool *pool)
{
	return ((pool - pools->lanes[lane].pools) % RF_ACCESS_KINDS + 1) & VIRTIO_IOMMU_MAP_F_WRITE;
}

bool rf_pools_have_writable_chunks(struct rf_pools *pools)
{
	/* Spares are only in the lists, and the chunks of single large buffers only in the counts. */
	for_each_pool(pool, lane, pools)
		if (is_writable(pools, lane, pool) && READ_ONCE(pool->first))
			return true;
	return atomic_read(&pools->pages_by_access[VIRTIO_IOMMU_MAP_F_WRITE - 1]) ||
	       atomic_read(&pools->pages_by_access[RF_BOTH_WAYS - 1]);
}

/* `found` counts the pages so far, and starts below 0 by those that are skipped. */
static void list_pages(struct rf_pool *pool, long *found, u64 *pfns, unsigned int count)
{
	for (struct rf_chunk *chunk = smp_load_acquire(&pool->first);
	     chunk && !chunk->is_spare && chunk->slot_shift >= PAGE_SHIFT && *found < count;
	     chunk = smp_load_acquire(&chunk->next)) {
		u64 taken = rf_chunk_all_slots(chunk) & ~READ_ONCE(chunk->free);

		for (; taken && *found < count; taken &= taken - 1, ++*found)
			if (*found >= 0)
				pfns[*found] = READ_ONCE(chunk->slots[__ffs64(taken)].phys) >> PAGE_SHIFT;
	}
}

unsigned int rf_pools_list_received(struct rf_pools *pools, unsigned int skip, u64 *pfns,
				    unsigned int count)
{
	long found = -(long)skip;

	rcu_read_lock();
	for_each_pool(pool, lane, pools)
		if (is_writable(pools, lane, pool))
			list_pages(pool, &found, pfns, count);
	rcu_read_unlock();
	return max_t(long, found, 0);
}

/* Keeps every map away from a chunk, if it is empty. */
static bool seal(struct rf_chunk *chunk)
{
	unsigned long all = rf_chunk_all_slots(chunk);

	return try_cmpxchg(&chunk->free, &all, 0);
}

/* Returns whether it destroyed a chunk. One at a time, because interrupts are off. */
static bool shrink_once(struct rf_pools *pools, struct rf_txn *txn, struct rf_pool *pool,
			unsigned int age)
{
	for (struct rf_chunk **place = &pool->first; *place; place = &(*place)->next) {
		struct rf_chunk *chunk = *place;

		if (age == IN_USE_TOO ||
		    (is_empty(chunk) && READ_ONCE(chunk->age) >= age && seal(chunk))) {
			smp_store_release(place, chunk->next);
			/* Only a map that holds one of its slots makes a chunk the latest. */
			WRITE_ONCE(pool->latest, NULL);
			if (age == RF_AGINGS_PER_IDLE_TIME && !chunk->is_spare)
				rf_count(txn->domain->link, evictions_when_idle, chunk->pages);
			give_back(pools, txn, chunk);
			return true;
		}
	}
	for (struct rf_chunk *chunk = pool->first; chunk; chunk = chunk->next)
		if (is_empty(chunk))
			WRITE_ONCE(chunk->age, READ_ONCE(chunk->age) + 1);
	WRITE_ONCE(pool->latest, NULL);
	return false;
}

static void shrink_pool(struct rf_pools *pools, unsigned int lane, struct rf_pool *pool,
			unsigned int age)
{
	struct rf_txn txn = { .domain = pools->store.domain };
	bool shrank;

	do {
		rf_txn_take_lane(&txn, lane);
		shrank = shrink_once(pools, &txn, pool, age);
		rf_txn_end(&txn);
	} while (shrank);
}

void rf_pools_shrink(struct rf_pools *pools, unsigned int age)
{
	for_each_pool(pool, lane, pools)
		shrink_pool(pools, lane, pool, age);
}

void rf_pools_empty(struct rf_pools *pools)
{
	rf_pools_shrink(pools, IN_USE_TOO);
	rf_spares_keep(pools, 0);
	/* What is left was for single large buffers. */
	for (u64 index = 0; index < RF_MAX_CHUNKS && atomic_read(&pools->pages); index++) {
		struct rf_txn txn = { .domain = pools->store.domain };

		if (pools->chunks[index])
			give_back(pools, &txn, pools->chunks[index]);
		rf_txn_end(&txn);
	}
}
