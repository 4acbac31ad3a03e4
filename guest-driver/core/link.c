// SPDX-License-Identifier: GPL-2.0
#include "link.h"
#include "allocator.h"
#include "policy.h"

int rf_link_init(struct rf_link *link, unsigned int nr_lanes)
{
	spin_lock_init(&link->domains_lock);
	link->counters = __alloc_percpu(sizeof(struct ringfence_counters),
					/* The host reads it by physical address: keep it in a page. */
					roundup_pow_of_two(sizeof(struct ringfence_counters)));
	link->lanes = kcalloc(nr_lanes, sizeof(*link->lanes), GFP_KERNEL);
	if (!link->counters || !link->lanes)
		goto no_memory;

	while (link->nr_lanes < nr_lanes) {
		struct rf_lane *lane = kzalloc(sizeof(*lane), GFP_KERNEL);

		if (!lane)
			goto no_memory;
		spin_lock_init(&lane->lock);
		lane->index = link->nr_lanes++;
		link->lanes[lane->index] = lane;
	}
	return 0;

no_memory:
	rf_link_destroy(link);
	return -ENOMEM;
}

void rf_link_destroy(struct rf_link *link)
{
	while (link->nr_lanes)
		kfree(link->lanes[--link->nr_lanes]);
	kfree(link->lanes);
	free_percpu(link->counters);
}

int rf_link_set_policy(struct rf_link *link, const struct ringfence_policy *policy)
{
	struct rf_settings settings = {
		.policy = rf_policy_find(policy->id),
		.allocator = rf_allocator_find(policy->allocator),
		.deferred = policy->deferred,
		.flush_batch = le32_to_cpu(policy->flush_batch),
		.flush_delay_us = le32_to_cpu(policy->flush_delay_us),
		.granule_order = policy->granule_order,
		.cache_granules = le32_to_cpu(policy->cache_granules),
		.idle_ms = le32_to_cpu(policy->idle_ms),
		.ram_pages = le64_to_cpu(policy->ram_end) >> PAGE_SHIFT,
	};

	if (!settings.policy || !settings.allocator || !settings.ram_pages ||
	    !settings.flush_batch || settings.flush_batch > RINGFENCE_BATCH_MAX ||
	    settings.granule_order > RF_HUGE_ORDER)
		return -EINVAL;
	settings.deferred &= !settings.policy->is_strict;
	link->settings = settings;
	return 0;
}
