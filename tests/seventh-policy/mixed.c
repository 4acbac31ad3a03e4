// SPDX-License-Identifier: GPL-2.0
/* As shared for what the device only reads, and as bounce for all else. */
#include "../catalog.h"
#include "../stores/cache.h"
#include "../stores/coherent.h"
#include "../stores/own.h"
#include "../stores/pools.h"

static u64 mixed_map(struct rf_store *const *stores, struct rf_txn *txn,
		     const struct rf_map_request *request, const struct rf_segment *segment)
{
	if (request->access == VIRTIO_IOMMU_MAP_F_READ)
		return rf_cache_map(stores, txn, request, segment);
	return rf_policy_bounce.map(stores, txn, request, segment);
}

const struct rf_policy rf_policy_mixed = {
	.name = "mixed",
	.id = 31,
	.is_strict = true,
	.stores = {
		[RF_ROLE_COHERENT] = { &rf_coherent },
		[RF_ROLE_POOLS] = { &rf_pools },
		[RF_ROLE_IN_PLACE] = { &rf_own, RINGFENCE_EXPOSES_UNCOPIED },
		[RF_ROLE_CACHE] = { &rf_cache, RINGFENCE_EXPOSES_READS },
		[RF_ROLE_OWN] = { &rf_own, RINGFENCE_EXPOSES_READS },
	},
	.map = mixed_map,
};
