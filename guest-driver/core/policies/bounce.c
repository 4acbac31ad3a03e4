// SPDX-License-Identifier: GPL-2.0
/* The device gets a copy of each buffer. Only coherent memory is mapped itself. */
#include "../copy.h"
#include "../policy.h"

static u64 bounce_map(struct rf_txn *txn, const struct rf_map_request *request,
		      const struct rf_segment *segment)
{
	struct rf_span span = rf_span_of(request, segment);

	return request->coherent ? rf_address_in(rf_map_own(txn, &span), segment) :
				   rf_copy_map(txn, request, segment);
}

const struct rf_policy rf_bounce = {
	.name = "bounce",
	.id = RINGFENCE_POLICY_BOUNCE,
	.start = rf_pools_create,
	.map_bytes = bounce_map,
};
