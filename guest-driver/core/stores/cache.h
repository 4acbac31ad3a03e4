/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Mappings that buffers share: one for each page and access, counted by its users. A page of the
 * cache is one granule, which may be many of the CPU's.
 */
#ifndef RF_CACHE_H
#define RF_CACHE_H

#include "../store.h"

extern const struct rf_store_ops rf_cache;

/*
 * The policy needs RF_ROLE_CACHE, and RF_ROLE_OWN for the buffers that the cache cannot take.
 * Returns the address, or 0 with txn->error set.
 */
u64 rf_cache_map(struct rf_store *const *stores, struct rf_txn *txn,
		 const struct rf_map_request *request, const struct rf_segment *segment);
void rf_cache_unmap(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size);

#endif
