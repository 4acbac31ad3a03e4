// SPDX-License-Identifier: GPL-2.0
#include "pools.h"
#include "chunks.h"
#include "spares.h"

/*
 * The eighths of the cap that one direction's chunks may come to. Copies that can do without
 * stop earlier, and so leave room for those that cannot.
 */
#define DIRECTION_EIGHTHS 6
#define OPTIONAL_EIGHTHS 5

/* NULL with txn->error set. */
static struct rf_chunk *grow(struct rf_txn *txn, u64 size, u32 access, u64 limit, bool is_optional)
{
	struct rf_pools *pools = txn->domain->pools;
	u32 share = pools->max_pages / 8 * (is_optional ? OPTIONAL_EIGHTHS : DIRECTION_EIGHTHS);
	struct rf_chunk *chunk = NULL;

	if ((u32)atomic_read(&pools->pages_by_access[access - 1]) + rf_chunk_pages(size) <= share)
		chunk = rf_chunk_create(txn, size, access, limit, true);
	else
		rf_count(txn->domain->link, at_cap, 1);
	if (chunk)
		atomic_add(chunk->pages, &pools->pages_by_access[access - 1]);
	else if (!is_optional && txn->error != -EIO)
		chunk = rf_spare_take(pools, size, access, limit);
	txn->error = chunk ? 0 : txn->error ?: -ENOMEM;
	return chunk;
}

static void give_back(struct rf_txn *txn, struct rf_chunk *chunk)
{
	struct rf_pools *pools = txn->domain->pools;

	if (chunk->is_spare)
		return rf_spare_give(pools, chunk);
	atomic_add(-(int)chunk->pages, &pools->pages_by_access[chunk->access - 1]);
	rf_count(txn->domain->link, evictions, rf_chunk_is_pooled(chunk) ? chunk->pages : 0);
	rf_chunk_destroy(txn, chunk);
}

static bool can_serve(struct rf_chunk *chunk, u64 limit)
{
	return chunk && READ_ONCE(chunk->free) && chunk->io_page + chunk->pages - 1 <= limit;
}

u64 rf_slot_take(struct rf_txn *txn, const struct rf_map_request *request, u64 size,
		 bool is_optional)
{
	unsigned int shift = max_t(unsigned int, order_base_2(size), RF_SMALLEST_SLOT_SHIFT);
	struct rf_lane_pools *lane = &txn->domain->pools->lanes[rf_txn_lane(txn)->index];
	u64 limit = request->dma_mask >> PAGE_SHIFT;
	struct rf_chunk **place, *chunk;
	unsigned int slot = 0;
	struct rf_pool *pool;

	if (shift > RF_CHUNK_SHIFT) {
		chunk = grow(txn, size, request->access, limit, is_optional);
		return chunk ? chunk->io_page << PAGE_SHIFT : 0;
	}

	/* The oldest chunks are used first, so that the ones that a burst added go idle. */
	pool = &lane->pools[request->access - 1][shift - RF_SMALLEST_SLOT_SHIFT];
	place = can_serve(pool->latest, limit) ? &pool->latest : &pool->first;
	while (*place && !can_serve(*place, limit))
		place = &(*place)->next;
	if (*place) {
		slot = __ffs64(READ_ONCE((*place)->free));
		test_and_clear_bit(slot, &(*place)->free);
	} else {
		*place = grow(txn, BIT_ULL(shift), request->access, limit, is_optional);
	}
	chunk = pool->latest = *place;
	if (!chunk)
		return 0;
	chunk->age = 0;
	return (chunk->io_page << PAGE_SHIFT) + ((u64)slot << shift);
}

void rf_slot_give(struct rf_txn *txn, struct rf_chunk *chunk, u64 address)
{
	/* With its last bit set a chunk may go, so nothing touches it afterwards. */
	if (rf_chunk_is_pooled(chunk))
		test_and_set_bit(rf_chunk_offset(chunk, address) >> chunk->slot_shift, &chunk->free);
	else
		give_back(txn, chunk);
}

/* Returns whether it destroyed a chunk. One at a time, because interrupts are off. */
static bool shrink_once(struct rf_txn *txn, struct rf_pool *pool, unsigned int age)
{
	for (struct rf_chunk **place = &pool->first, *chunk; (chunk = *place); place = &chunk->next) {
		if (smp_load_acquire(&chunk->free) == rf_chunk_all_slots(chunk) && chunk->age >= age) {
			*place = chunk->next;
			give_back(txn, chunk);
			return true;
		}
	}
	for (struct rf_chunk *chunk = pool->first; chunk; chunk = chunk->next)
		chunk->age += READ_ONCE(chunk->free) == rf_chunk_all_slots(chunk);
	return false;
}

static void shrink_pool(struct rf_domain *domain, unsigned int lane, struct rf_pool *pool,
			unsigned int age)
{
	struct rf_txn txn = { .domain = domain };
	bool shrank;

	do {
		rf_txn_take_lane(&txn, lane);
		pool->latest = NULL;
		shrank = shrink_once(&txn, pool, age);
		rf_txn_end(&txn);
	} while (shrank);
}

void rf_pools_shrink(struct rf_pools *pools, unsigned int age)
{
	for (unsigned int lane = 0; lane < pools->domain->link->nr_lanes; lane++)
		for (unsigned int access = 0; access < RF_ACCESS_KINDS; access++)
			for (unsigned int size = 0; size < RF_SLOT_SIZES; size++)
				shrink_pool(pools->domain, lane,
					    &pools->lanes[lane].pools[access][size], age);
}

int rf_pools_create(struct rf_domain *domain)
{
	const struct rf_settings *settings = &domain->link->settings;
	u64 cap = (u64)settings->cache_granules << settings->granule_order;
	struct rf_pools *pools = kzalloc(sizeof(*pools), GFP_KERNEL);

	if (!pools)
		return -ENOMEM;
	pools->domain = domain;
	/* At least a chunk for each direction. */
	pools->max_pages = min_t(u64, max_t(u64, cap, 2 * RF_CHUNK_PAGES),
				 RF_MAX_CHUNKS * RF_CHUNK_PAGES);
	spin_lock_init(&pools->spares_lock);
	pools->chunks = kvcalloc(RF_MAX_CHUNKS, sizeof(*pools->chunks), GFP_KERNEL);
	pools->lanes = kvcalloc(domain->link->nr_lanes, sizeof(*pools->lanes), GFP_KERNEL);
	domain->pools = pools;
	if (!pools->chunks || !pools->lanes)
		return -ENOMEM;
	rf_spares_create(pools);
	return 0;
}

void rf_pools_destroy(struct rf_pools *pools)
{
	if (!pools)
		return;
	rf_spares_destroy(pools);
	kvfree(pools->chunks);
	kvfree(pools->lanes);
	kfree(pools);
}
