/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The cache's short way, for a buffer whose pages are mapped, stay mapped, and lie in one leaf at
 * its identity address. It only counts users. All else, and larger granules, go the way of cache.c.
 */
#ifndef RF_HITS_H
#define RF_HITS_H

#include "../store.h"

/* The policy needs the same stores as for rf_cache_map(). */
rf_plain_map rf_cache_map_plain;
void rf_cache_unmap_one(struct rf_store *store, u64 address, u64 size, bool skip_sync);

/* rf_cache_map() and rf_cache_unmap(), after a try of the short way. They serve a list's entries. */
u64 rf_cache_map_hit_first(struct rf_store *const *stores, struct rf_txn *txn,
			   const struct rf_map_request *request, const struct rf_segment *segment);
void rf_cache_unmap_hit_first(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size,
			      bool skip_sync);

#endif
