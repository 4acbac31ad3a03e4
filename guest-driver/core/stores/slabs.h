/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Large pools cut their chunks from slabs, and so do all pools where the granule is larger than a
 * chunk. A slab is a huge page, or one granule, in one mapping. Its lane's lock covers it.
 */
#ifndef RF_SLABS_H
#define RF_SLABS_H

#include "pool_tables.h"

struct rf_slab {
	struct rf_slab *next;
	u64 pfn, io_page;
	/* A bit for each chunk. */
	u64 free;
	u32 access;
};

/* Gives the chunk its memory and its address. False if no slab is to be had. */
bool rf_slab_cut(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk, u64 limit);
/* On the lane that cut the chunk. A slab goes with its last one. */
void rf_slab_rejoin(struct rf_pools *pools, struct rf_txn *txn, const struct rf_chunk *chunk);

#endif
