/* SPDX-License-Identifier: GPL-2.0 */
/* A policy decides where a streaming mapping goes and how long it lasts. */
#ifndef RF_POLICY_H
#define RF_POLICY_H

#include "txn.h"

struct rf_policy {
	const char *name;
	u8 id;
	/* It never queues an unmap, whatever the host would allow. */
	bool is_strict;
	/* Optional. Prepares an attached domain, and may sleep. */
	int (*start)(struct rf_domain *domain);
	/* The span's first I/O page, or 0 with txn->error set. */
	u64 (*map)(struct rf_txn *txn, const struct rf_span *span);
	/* Instead of `map`, for a policy that goes by bytes. The address, or 0 with txn->error set. */
	u64 (*map_bytes)(struct rf_txn *txn, const struct rf_map_request *request,
			 const struct rf_segment *segment);
};

/* Each is a file in policies/. */
#define RF_POLICIES(X) \
	X(rf_direct_map) \
	X(rf_single_use) \
	X(rf_shared) \
	X(rf_persistent) \
	X(rf_software) \
	X(rf_bounce)

#define RF_DECLARE_POLICY(policy) extern const struct rf_policy policy;
RF_POLICIES(RF_DECLARE_POLICY)

const struct rf_policy *rf_policy_find(u8 id);
/* Bit n: policy n is built in. */
u32 rf_policy_mask(void);

#endif
