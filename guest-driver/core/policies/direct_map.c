// SPDX-License-Identifier: GPL-2.0
/* All RAM is mapped once, in a window. A device that cannot reach it is served from a cache. */
#include "../catalog.h"
#include "../stores/cache.h"
#include "../stores/coherent.h"
#include "../stores/direct.h"
#include "../stores/own.h"

enum { DIRECT, CACHE, OWN };

static u64 direct_map_map(struct rf_store *const *stores, struct rf_txn *txn,
			  const struct rf_map_request *request, const struct rf_segment *segment)
{
	return rf_direct_map(stores[DIRECT], request, segment) ?:
	       rf_cache_map(&stores[CACHE], txn, request, segment);
}

const struct rf_policy rf_policy_direct_map = {
	.name = "direct-map",
	.id = RINGFENCE_POLICY_DIRECT_MAP,
	.coherent = { &rf_coherent },
	.stores = {
		[DIRECT] = { &rf_direct, RF_EXPOSES_PAGES | RINGFENCE_EXPOSES_TOO_MUCH },
		[CACHE] = { &rf_cache, RF_EXPOSES_PAGES, .keeps_idle = true },
		[OWN] = { &rf_own, RF_EXPOSES_PAGES },
	},
	.map = direct_map_map,
};
