/* SPDX-License-Identifier: GPL-2.0 */
/* A mapping for each buffer, at an address of its own, from its map to its unmap. */
#ifndef RF_OWN_H
#define RF_OWN_H

#include "../store.h"

struct rf_own {
	struct rf_store store;
	struct rf_allocator *allocator;
};

extern const struct rf_store_ops rf_own;

/* The address, or 0 with txn->error set. */
u64 rf_own_map(struct rf_store *store, struct rf_txn *txn, const struct rf_map_request *request,
	       const struct rf_segment *segment);

/* Its operations, for a store that builds on it. */
unsigned long rf_own_shape(const struct rf_settings *settings);
int rf_own_start(struct rf_store *store, const struct rf_settings *settings);
void rf_own_stop(struct rf_store *store);
void rf_own_unmap(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size, bool skip_sync);
void rf_own_reclaim(struct rf_store *store);

#endif
