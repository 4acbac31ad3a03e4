/* SPDX-License-Identifier: GPL-2.0 */
/* The host's word on the policy, checked and in the frontend's own terms. */
#ifndef RF_SETTINGS_H
#define RF_SETTINGS_H

#include "port.h"

struct rf_settings {
	const struct rf_policy *policy;
	const struct rf_allocator_ops *allocator;
	bool deferred;
	u32 flush_batch;
	u32 flush_delay_us;
	u32 granule_order;
	u32 cache_granules, most_granules;
	u32 idle_ms;
	/* Where RAM ends now, and where it may come to end. */
	u64 ram_pages, most_ram_pages;
};

#endif
