/* SPDX-License-Identifier: GPL-2.0 */
/* Taking slots from the pools, which grow and shrink for that. */
#ifndef RF_SLOTS_H
#define RF_SLOTS_H

#include "pool_tables.h"

/*
 * The address of a free slot of this size, or 0 with txn->error set. `is_optional` says that the
 * caller can do without one, and is to be refused first.
 */
u64 rf_slot_take(struct rf_pools *pools, struct rf_txn *txn, const struct rf_map_request *request,
		 u64 size, bool is_optional);
void rf_slot_give(struct rf_pools *pools, struct rf_txn *txn, struct rf_chunk *chunk, u64 address);
/* Gives back the empty chunks of at least this age, and ages the other empty ones. */
void rf_pools_shrink(struct rf_pools *pools, unsigned int age);
/* Gives back every chunk, whatever is in it. */
void rf_pools_empty(struct rf_pools *pools);

#endif
