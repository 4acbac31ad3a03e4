/* SPDX-License-Identifier: GPL-2.0 */
/* The rule of bounce, for a policy that builds on it. It needs RF_ROLE_POOLS and RF_ROLE_IN_PLACE. */
#ifndef RF_BOUNCE_H
#define RF_BOUNCE_H

#include "../policy.h"

u64 rf_bounce_map(struct rf_store *const *stores, struct rf_txn *txn,
		  const struct rf_map_request *request, const struct rf_segment *segment);
rf_plain_map rf_bounce_map_plain;
/* A new receive page still holds what its last owner left there. */
void rf_clear_if_fresh(struct rf_txn *txn, const struct rf_segment *segment);

#endif
