/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Where the granule is larger than a chunk, pools cut their chunks from slabs. A slab is one
 * granule of memory in one mapping. It belongs to one lane, whose lock covers it.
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
