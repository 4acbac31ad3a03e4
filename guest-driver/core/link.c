// SPDX-License-Identifier: GPL-2.0
#include "link.h"

int rf_link_init(struct rf_link *link, unsigned int nr_lanes)
{
	/* The host reads a CPU's counters by physical address, so they must lie in one page. */
	link->counters = __alloc_percpu(sizeof(struct ringfence_counters),
					roundup_pow_of_two(sizeof(struct ringfence_counters)));
	link->lanes = kcalloc(nr_lanes, sizeof(*link->lanes), GFP_KERNEL);
	if (!link->counters || !link->lanes)
		goto no_memory;

	while (link->nr_lanes < nr_lanes) {
		struct rf_lane *lane = kzalloc(sizeof(*lane), GFP_KERNEL);

		if (!lane)
			goto no_memory;
		spin_lock_init(&lane->lock);
		lane->link = link;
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
