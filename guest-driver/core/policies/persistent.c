// SPDX-License-Identifier: GPL-2.0
/* A page stays mapped after its last user, until the cap or its idle time evicts it. */
#include "../catalog.h"
#include "../stores/cache.h"
#include "../stores/coherent.h"
#include "../stores/hits.h"
#include "../stores/own.h"

const struct rf_policy rf_policy_persistent = {
	.name = "persistent",
	.id = RINGFENCE_POLICY_PERSISTENT,
	.stores = {
		[RF_ROLE_COHERENT] = { &rf_coherent },
		[RF_ROLE_CACHE] = { &rf_cache, RF_EXPOSES_PAGES, .keeps_idle = true },
		[RF_ROLE_OWN] = { &rf_own, RF_EXPOSES_PAGES },
	},
	.map = rf_cache_map_hit_first,
	.map_plain = rf_cache_map_plain,
};
