// SPDX-License-Identifier: GPL-2.0
/* A page stays mapped after its last user, until the cap or its idle time evicts it. */
#include "../cache.h"
#include "../policy.h"

static int persistent_start(struct rf_domain *domain)
{
	return rf_cache_create(domain, domain->link->settings.cache_granules, true);
}

const struct rf_policy rf_persistent = {
	.name = "persistent",
	.id = RINGFENCE_POLICY_PERSISTENT,
	.start = persistent_start,
	.map = rf_cache_map,
};
