// SPDX-License-Identifier: GPL-2.0
/* All RAM is mapped once, in a window. A device that cannot reach it is served from a cache. */
#include "../catalog.h"
#include "../map.h"
#include "../stores/cache.h"
#include "../stores/coherent.h"
#include "../stores/direct.h"
#include "../stores/own.h"

enum { DIRECT, CACHE, OWN };

static u64 direct_map_map(struct rf_store *const *stores, struct rf_txn *txn,
			  const struct rf_map_request *request, const struct rf_segment *segment)
{
	u64 last = segment->phys + (segment->size ?: 1) - 1;

	if (rf_direct_serves(stores[DIRECT], last, request->dma_mask))
		return rf_store_hold(stores[DIRECT], rf_direct_address(stores[DIRECT], segment->phys));
	return rf_cache_map(&stores[CACHE], txn, request, segment);
}

static u64 direct_map_plain(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
			    u64 dma_mask, u32 traits)
{
	if (unlikely(!rf_direct_serves(stores[DIRECT], phys + size, dma_mask)))
		return rf_map_plain(stores, phys, size, access, dma_mask, traits);
	return rf_store_hold_plain(stores[DIRECT], rf_direct_address(stores[DIRECT], phys), access);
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
	.map_plain = direct_map_plain,
};
