// SPDX-License-Identifier: GPL-2.0
/* Every buffer has a mapping of its own, from map to unmap. */
#include "../policy.h"

const struct rf_policy rf_single_use = {
	.name = "single-use",
	.id = RINGFENCE_POLICY_SINGLE_USE,
	.map = rf_map_own,
};
