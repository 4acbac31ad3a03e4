// SPDX-License-Identifier: GPL-2.0
/* All RAM is mapped once, in a window. A device that cannot reach it is served from a cache. */
#include "../catalog.h"
#include "../map.h"
#include "../stores/cache.h"
#include "../stores/coherent.h"
#include "../stores/direct.h"
#include "../stores/own.h"

static u64 direct_map_map(struct rf_store *const *stores, struct rf_txn *txn,
			  const struct rf_map_request *request, const struct rf_segment *segment)
{
	struct rf_store *direct = stores[RF_ROLE_DIRECT];
	u64 last = segment->phys + (segment->size ?: 1) - 1;

	if (rf_direct_serves(direct, last, request->dma_mask))
		return rf_store_hold(direct, rf_direct_address(direct, segment->phys));
	return rf_cache_map(stores, txn, request, segment);
}

static u64 direct_map_plain(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
			    u64 dma_mask, u32 traits)
{
	struct rf_store *direct = stores[RF_ROLE_DIRECT];

	if (unlikely(!rf_direct_serves(direct, phys + size, dma_mask)))
		return rf_map_plain(stores, phys, size, access, dma_mask, traits);
	return rf_store_hold_plain(direct, rf_direct_address(direct, phys), access);
}

const struct rf_policy rf_policy_direct_map = {
	.name = "direct-map",
	.id = RINGFENCE_POLICY_DIRECT_MAP,
	.stores = {
		[RF_ROLE_COHERENT] = { &rf_coherent },
		[RF_ROLE_DIRECT] = { &rf_direct, RF_EXPOSES_PAGES | RINGFENCE_EXPOSES_TOO_MUCH },
		[RF_ROLE_CACHE] = { &rf_cache, RF_EXPOSES_PAGES, .keeps_idle = true },
		[RF_ROLE_OWN] = { &rf_own, RF_EXPOSES_PAGES },
	},
	.map = direct_map_map,
	.map_plain = direct_map_plain,
};
