// SPDX-License-Identifier: GPL-2.0
/* A buffer is granted to the byte, and the host checks each descriptor against that. */
#include "../grants.h"
#include "../policy.h"

const struct rf_policy rf_software = {
	.name = "software",
	.id = RINGFENCE_POLICY_SOFTWARE,
	.start = rf_grants_create,
	.map_bytes = rf_grant,
};
