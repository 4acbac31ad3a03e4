/* SPDX-License-Identifier: GPL-2.0 */
/* The copies between a buffer and its slot in a pool. None goes beyond the buffer. */
#ifndef RF_COPY_H
#define RF_COPY_H

#include "../store.h"

/* The copy's address, or 0 with txn->error set. `traits` stand for the request's. */
u64 rf_copy_map(struct rf_store *store, struct rf_txn *txn, const struct rf_map_request *request,
		const struct rf_segment *segment, u32 traits);
/* For a policy whose first store is the pools, and a buffer that needs no offset and no padding. */
rf_plain_map rf_copy_map_plain;
/* The same for a buffer that the device only reads, and for an empty one that it only writes. */
rf_plain_map rf_copy_map_sent, rf_copy_map_received;
void rf_copy_unmap(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size,
		   bool skip_sync);
void rf_copy_unmap_one(struct rf_store *store, u64 address, u64 size, bool skip_sync);
void rf_copy_for_cpu(struct rf_store *store, u64 address, u64 size);
void rf_copy_for_device(struct rf_store *store, u64 address, u64 size);

#endif
