// SPDX-License-Identifier: GPL-2.0
/* As shared for what the device only reads, and as bounce for all else. */
#include "../catalog.h"
#include "../stores/cache.h"
#include "../stores/coherent.h"
#include "../stores/own.h"
#include "../stores/pools.h"

/* The first two are in bounce's order. */
enum { POOLS, IN_PLACE, CACHE, OWN };

static u64 mixed_map(struct rf_store *const *stores, struct rf_txn *txn,
		     const struct rf_map_request *request, const struct rf_segment *segment)
{
	if (request->access == VIRTIO_IOMMU_MAP_F_READ)
		return rf_cache_map(&stores[CACHE], txn, request, segment);
	return rf_policy_bounce.map(stores, txn, request, segment);
}

const struct rf_policy rf_policy_mixed = {
	.name = "mixed",
	.id = 31,
	.is_strict = true,
	.coherent = { &rf_coherent },
	.stores = {
		[POOLS] = { &rf_pools },
		[IN_PLACE] = { &rf_own, RINGFENCE_EXPOSES_UNCOPIED },
		[CACHE] = { &rf_cache, RINGFENCE_EXPOSES_READS },
		[OWN] = { &rf_own, RINGFENCE_EXPOSES_READS },
	},
	.map = mixed_map,
};
