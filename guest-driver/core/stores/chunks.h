/* SPDX-License-Identifier: GPL-2.0 */
/* A chunk's memory, its addresses and its mapping. */
#ifndef RF_CHUNKS_H
#define RF_CHUNKS_H

#include "pool_tables.h"

/*
 * A chunk with slots of this size, of which the first is taken. NULL at the cap, or if anything is
 * short; txn->error is set if the host refused it. Without `may_cut` it is not cut from a slab.
 */
struct rf_chunk *rf_chunk_create(struct rf_pools *pools, struct rf_txn *txn, u64 size, u32 access,
				 u64 limit, bool may_cut);
void rf_chunk_destroy(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk);

static inline u64 rf_chunk_pages(u64 size)
{
	return ALIGN(size, BIT_ULL(RF_CHUNK_SHIFT)) >> PAGE_SHIFT;
}

static inline bool rf_chunk_is_pooled(const struct rf_chunk *chunk)
{
	return chunk->slot_shift <= RF_LARGEST_SLOT_SHIFT;
}

static inline unsigned int rf_slots_in(unsigned int slot_shift)
{
	return slot_shift < RF_CHUNK_SHIFT ? 1U << (RF_CHUNK_SHIFT - slot_shift) : 1;
}

static inline unsigned long rf_chunk_all_slots(const struct rf_chunk *chunk)
{
	return ~0UL >> (BITS_PER_LONG - rf_slots_in(chunk->slot_shift));
}

/* Cuts an empty chunk into slots of this size, and takes the first. */
static inline void rf_chunk_divide(struct rf_chunk *chunk, u64 size)
{
	chunk->slot_shift = order_base_2(size);
	chunk->age = 0;
	WRITE_ONCE(chunk->free, rf_chunk_all_slots(chunk) & ~1UL);
}

#endif
