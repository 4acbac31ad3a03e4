// SPDX-License-Identifier: GPL-2.0
#include "slots.h"
#include "chunks.h"
#include "spares.h"

/*
 * The eighths that one direction's chunks may come to: of the host's limits, or of the cap for
 * copies that can do without. Those stop earlier, and so leave room for the others.
 */
#define DIRECTION_EIGHTHS 6
#define OPTIONAL_EIGHTHS 5

/* NULL with txn->error set. */
static struct rf_chunk *grow(struct rf_pools *pools, struct rf_txn *txn, u64 size, u32 access,
			     u64 limit, bool is_optional)
{
	u32 share = is_optional ? READ_ONCE(pools->cap) / 8 * OPTIONAL_EIGHTHS :
				  READ_ONCE(pools->most) / 8 * DIRECTION_EIGHTHS;
	struct rf_chunk *chunk = NULL;

	if ((u32)atomic_read(&pools->pages_by_access[access - 1]) + rf_chunk_pages(size) <= share)
		chunk = rf_chunk_create(pools, txn, size, access, limit, true);
	else
		rf_note_lack(txn->domain, RF_LACKS_ROOM);
	if (chunk)
		atomic_add(chunk->pages, &pools->pages_by_access[access - 1]);
	else if (!is_optional && txn->error != -EIO)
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

static bool can_serve(struct rf_chunk *chunk, u64 limit)
{
	return chunk && READ_ONCE(chunk->free) && chunk->io_page + chunk->pages - 1 <= limit;
}

u64 rf_slot_take(struct rf_pools *pools, struct rf_txn *txn, const struct rf_map_request *request,
		 u64 size, bool is_optional)
{
	unsigned int shift = max_t(unsigned int, order_base_2(size), RF_SMALLEST_SLOT_SHIFT);
	struct rf_lane_pools *lane = &pools->lanes[rf_txn_lane(txn)->index];
	u64 limit = request->dma_mask >> PAGE_SHIFT;
	struct rf_chunk **place, *chunk;
	unsigned int slot = 0;
	struct rf_pool *pool;

	if (shift > RF_CHUNK_SHIFT) {
		chunk = grow(pools, txn, size, request->access, limit, is_optional);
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
		*place = grow(pools, txn, BIT_ULL(shift), request->access, limit, is_optional);
	}
	chunk = *place;
	pool->latest = chunk;
	if (!chunk)
		return 0;
	chunk->age = 0;
	return (chunk->io_page << PAGE_SHIFT) + ((u64)slot << shift);
}

void rf_slot_give(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk, u64 address)
{
	/* With its last bit set a chunk may go, so nothing touches it afterwards. */
	if (rf_chunk_is_pooled(chunk))
		test_and_set_bit(rf_chunk_offset(chunk, address) >> chunk->slot_shift,
				 &chunk->free);
	else
		give_back(pools, txn, chunk);
}

/* In place of an age: chunks go even if buffers are in them. */
#define IN_USE_TOO UINT_MAX

static bool is_empty(struct rf_chunk *chunk)
{
	return smp_load_acquire(&chunk->free) == rf_chunk_all_slots(chunk);
}

/* Returns whether it destroyed a chunk. One at a time, because interrupts are off. */
static bool shrink_once(struct rf_pools *pools, struct rf_txn *txn, struct rf_pool *pool,
			unsigned int age)
{
	for (struct rf_chunk **place = &pool->first; *place; place = &(*place)->next) {
		struct rf_chunk *chunk = *place;

		if (age == IN_USE_TOO || (is_empty(chunk) && chunk->age >= age)) {
			*place = chunk->next;
			give_back(pools, txn, chunk);
			return true;
		}
	}
	for (struct rf_chunk *chunk = pool->first; chunk; chunk = chunk->next)
		chunk->age += is_empty(chunk);
	return false;
}

static void shrink_pool(struct rf_pools *pools, unsigned int lane, struct rf_pool *pool,
			unsigned int age)
{
	struct rf_txn txn = { .domain = pools->store.domain };
	bool shrank;

	do {
		rf_txn_take_lane(&txn, lane);
		pool->latest = NULL;
		shrank = shrink_once(pools, &txn, pool, age);
		rf_txn_end(&txn);
	} while (shrank);
}

void rf_pools_shrink(struct rf_pools *pools, unsigned int age)
{
	for (unsigned int lane = 0; lane < pools->store.domain->link->nr_lanes; lane++)
		for (unsigned int access = 0; access < RF_ACCESS_KINDS; access++)
			for (unsigned int size = 0; size < RF_SLOT_SIZES; size++)
				shrink_pool(pools, lane, &pools->lanes[lane].pools[access][size],
					    age);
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
