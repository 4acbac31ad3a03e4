// SPDX-License-Identifier: GPL-2.0
/* A buffer is granted to the byte, and the host checks each descriptor against that. */
#include "../catalog.h"
#include "../stores/grants.h"

static u64 software_map(struct rf_store *const *stores, struct rf_txn *txn,
			const struct rf_map_request *request, const struct rf_segment *segment)
{
	return rf_grant(stores[RF_ROLE_GRANTS], txn, request, segment);
}

const struct rf_policy rf_policy_software = {
	.name = "software",
	.id = RINGFENCE_POLICY_SOFTWARE,
	.host_maps = true,
	.stores = {
		[RF_ROLE_COHERENT] = { &rf_grants },
		[RF_ROLE_GRANTS] = { &rf_grants },
	},
	.map = software_map,
};
