/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the pools consist of.
 *
 * Each lane has a pool for each access and slot size. A pool is a list of chunks, which is changed
 * under the lane's lock and read under RCU. A slot is taken, and given back by any vCPU, with one
 * atomic operation. A slot of over 64 KiB is a whole chunk. A buffer that is larger than any slot
 * gets a chunk of its own, which goes with it.
 */
#ifndef RF_POOL_TABLES_H
#define RF_POOL_TABLES_H

#include "../store.h"

#define RF_CHUNK_ORDER 4
#define RF_CHUNK_PAGES (1U << RF_CHUNK_ORDER)
#define RF_CHUNK_SHIFT (PAGE_SHIFT + RF_CHUNK_ORDER)
/* Chunks stay in the first 4 GiB of addresses, which keeps their table small. */
#define RF_MAX_CHUNKS BIT_ULL(32 - RF_CHUNK_SHIFT)
/* From 1 KiB to 1 MiB. */
#define RF_SMALLEST_SLOT_SHIFT 10
#define RF_LARGEST_SLOT_SHIFT 20
#define RF_SLOT_SIZES (RF_LARGEST_SLOT_SHIFT - RF_SMALLEST_SLOT_SHIFT + 1)
#define RF_POOLS_PER_LANE (RF_ACCESS_KINDS * RF_SLOT_SIZES)

/* The buffer that a slot holds a copy of, and where in the slot. */
struct rf_slot {
	u64 phys;
	u32 size;
	u32 offset : 31;
	/* Whether only syncs copy anything back. */
	u32 unmaps_late : 1;
};

struct rf_chunk {
	struct rf_chunk *next;
	/* A bit for each slot. Who takes them all may take the chunk away. */
	unsigned long free;
	u64 io_page;
	/* NULL unless it is in one piece. */
	void *memory;
	u32 pages, access;
	u8 slot_shift;
	/* Agings that have found it empty. */
	u8 age;
	/* The chunk's memory is in pieces of this order, or of 0 if none was to be had. */
	u8 piece_order;
	/* A spare moves between lists without a grace period, so it is used only under a lock. */
	bool is_spare;
	u64 *pieces;
	/* What it was cut from, if its memory and its mapping are not its own. */
	struct rf_slab *slab;
	struct rcu_head rcu;
	struct rf_slot slots[];
};

struct rf_pools {
	struct rf_store store;
	/* By I/O page / RF_CHUNK_PAGES. */
	struct rf_chunk **chunks;
	struct rf_lane_pools {
		struct rf_pool {
			struct rf_chunk *first, *latest;
		} pools[RF_POOLS_PER_LANE];
		struct rf_slab *slabs;
	} ____cacheline_aligned *lanes;
	/* The policy's cap, and what the host's limits allow. Both are pages. */
	u32 cap, most;
	unsigned int granule_order;
	/* Written only when a pool grows or shrinks. */
	atomic_t pages ____cacheline_aligned;
	/* Without the spares. */
	atomic_t pages_by_access[RF_ACCESS_KINDS];
	/* Taken after a lane's lock. */
	spinlock_t spares_lock;
	/* For each access: those of one chunk's size, and the large ones. */
	struct rf_spares {
		struct rf_chunk *first;
		/* With those that pools have taken. */
		unsigned int count;
	} spares[RF_ACCESS_KINDS][2];
	/* The domain's `copies_for_disk` when the spares were last made. */
	bool has_disk;
};

static inline struct rf_pools *rf_pools_of(struct rf_store *store)
{
	return container_of(store, struct rf_pools, store);
}

/* Whether the pools stay within `limit` with these pages, which are counted either way. */
static inline bool rf_pools_charge(struct rf_pools *pools, u32 pages, u32 limit)
{
	return (u32)atomic_add_return(pages, &pools->pages) <= limit;
}

/* NULL if the address is in no chunk. */
static inline struct rf_chunk *rf_chunk_at(struct rf_pools *pools, u64 address)
{
	u64 index = address >> RF_CHUNK_SHIFT;

	return index < RF_MAX_CHUNKS ? smp_load_acquire(&pools->chunks[index]) : NULL;
}

static inline u64 rf_chunk_offset(const struct rf_chunk *chunk, u64 address)
{
	return address - (chunk->io_page << PAGE_SHIFT);
}

#endif
