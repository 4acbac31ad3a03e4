/* SPDX-License-Identifier: GPL-2.0 */
/* Taking slots from the pools, which grow and shrink for that. */
#ifndef RF_SLOTS_H
#define RF_SLOTS_H

#include "pool_tables.h"

#define RF_OLDEST_CHUNKS 4

static inline unsigned int rf_slot_shift_for(u64 size)
{
	return fls64((size - 1) | (BIT_ULL(RF_SMALLEST_SLOT_SHIFT) - 1));
}

/* A slot is aligned to its size. This one is as aligned as the buffer at `phys`, up to a page. */
static inline unsigned int rf_aligned_slot_shift_for(u64 phys, u64 size)
{
	return rf_slot_shift_for(((size - 1) | ((phys - 1) & ~phys & (PAGE_SIZE - 1))) + 1);
}

static inline struct rf_pool *rf_pool_of(struct rf_pools *pools, unsigned int lane, u32 access,
					 unsigned int slot_shift)
{
	return &pools->lanes[lane].pools[(slot_shift - RF_SMALLEST_SLOT_SHIFT) * RF_ACCESS_KINDS +
					 access - 1];
}

/* False if the chunk has no free slot that ends within `limit`. */
static __always_inline bool rf_slot_claim(struct rf_chunk *chunk, u64 limit, unsigned int *slot)
{
	unsigned long free = READ_ONCE(chunk->free);

	if (unlikely(chunk->io_page + chunk->pages - 1 > limit))
		return false;
	do {
		if (!free)
			return false;
	} while (!try_cmpxchg(&chunk->free, &free, free & (free - 1)));
	*slot = __ffs64(free);
	WRITE_ONCE(chunk->age, 0);
	return true;
}

/* The first of `count` chunks that has a free slot, or NULL. It leaves the spares out. */
static __always_inline struct rf_chunk *rf_slot_among(struct rf_chunk **place, unsigned int count,
						      u64 limit, unsigned int *slot)
{
	for (struct rf_chunk *chunk; count-- && (chunk = smp_load_acquire(place)) && !chunk->is_spare;
	     place = &chunk->next)
		if (rf_slot_claim(chunk, limit, slot))
			return chunk;
	return NULL;
}

/*
 * Takes a slot without a lock, and returns its chunk or NULL. The oldest chunks are tried first, so
 * that the ones that a burst added go idle. A big ring frees its slots in the order in which it
 * took them, so beyond those the search goes on from the latest.
 */
static __always_inline struct rf_chunk *rf_slot_at_hand(struct rf_pool *pool, u64 limit,
							unsigned int *slot)
{
	struct rf_chunk *latest = smp_load_acquire(&pool->latest), *chunk;

	if (likely(latest && rf_slot_claim(latest, limit, slot)))
		return latest;
	chunk = rf_slot_among(&pool->first, RF_OLDEST_CHUNKS, limit, slot);
	if (!chunk && latest)
		chunk = rf_slot_among(&latest->next, UINT_MAX, limit, slot);
	chunk = chunk ?: rf_slot_among(&pool->first, UINT_MAX, limit, slot);
	if (chunk)
		smp_store_release(&pool->latest, chunk);
	return chunk;
}

/* Of a pooled chunk. With its last slot back it may go, so nothing touches it afterwards. */
static inline void rf_slot_free(struct rf_chunk *chunk, unsigned int slot)
{
	test_and_set_bit(slot, &chunk->free);
}

/* The address of a free slot of this size, or 0 with txn->error set. */
u64 rf_slot_take(struct rf_pools *pools, struct rf_txn *txn, const struct rf_map_request *request,
		 u64 size);
void rf_slot_give(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk, u64 address);
/* The pages of the pooled chunks that have a buffer in them. */
u32 rf_pools_busy_pages(struct rf_pools *pools);
/* Whether a device may be able to write a copy. */
bool rf_pools_have_writable_chunks(struct rf_pools *pools);
/*
 * Lists up to `count` whole pages that have a copy that a device can write, but for the first `skip`.
 * Returns how many. Each may be unmapped at any time.
 */
unsigned int rf_pools_list_received(struct rf_pools *pools, unsigned int skip, u64 *pfns,
				    unsigned int count);
/* Gives back the empty chunks of at least this age, and ages the other empty ones. */
void rf_pools_shrink(struct rf_pools *pools, unsigned int age);
/* Gives back every chunk, whatever is in it. */
void rf_pools_empty(struct rf_pools *pools);

#endif
