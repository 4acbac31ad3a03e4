// SPDX-License-Identifier: GPL-2.0
/* The device gets a copy of each buffer. Only coherent memory is mapped itself. */
#include "../copy.h"
#include "../policy.h"

const struct rf_policy rf_bounce = {
	.name = "bounce",
	.id = RINGFENCE_POLICY_BOUNCE,
	.start = rf_pools_create,
	.map_bytes = rf_copy_map,
};
