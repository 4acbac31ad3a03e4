/* SPDX-License-Identifier: GPL-2.0 */
/* A mapping for each buffer, at an address of its own, from its map to its unmap. */
#ifndef RF_OWN_H
#define RF_OWN_H

#include "../store.h"

extern const struct rf_store_ops rf_own;

/* The address, or 0 with txn->error set. */
u64 rf_own_map(struct rf_store *store, struct rf_txn *txn, const struct rf_map_request *request,
	       const struct rf_segment *segment);

#endif
