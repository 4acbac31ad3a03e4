// SPDX-License-Identifier: GPL-2.0
/* Buffers in one page share its mapping, which goes with the last of them. */
#include "../cache.h"
#include "../policy.h"

static int shared_start(struct rf_domain *domain)
{
	return rf_cache_create(domain, 0, true);
}

const struct rf_policy rf_shared = {
	.name = "shared",
	.id = RINGFENCE_POLICY_SHARED,
	.start = shared_start,
	.map = rf_cache_map,
};
