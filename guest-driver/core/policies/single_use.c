// SPDX-License-Identifier: GPL-2.0
/* Every buffer has a mapping of its own, from map to unmap. */
#include "../catalog.h"
#include "../stores/coherent.h"
#include "../stores/own.h"

static u64 single_use_map(struct rf_store *const *stores, struct rf_txn *txn,
			  const struct rf_map_request *request, const struct rf_segment *segment)
{
	return rf_own_map(stores[RF_ROLE_OWN], txn, request, segment);
}

const struct rf_policy rf_policy_single_use = {
	.name = "single-use",
	.id = RINGFENCE_POLICY_SINGLE_USE,
	.stores = {
		[RF_ROLE_COHERENT] = { &rf_coherent },
		[RF_ROLE_OWN] = { &rf_own, RF_EXPOSES_PAGES },
	},
	.map = single_use_map,
};
