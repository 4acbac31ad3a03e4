// SPDX-License-Identifier: GPL-2.0
/*
 * Tells Linux whether a device's syncs have to reach the frontend. They cost a received packet more
 * than its copy does, so they rest while a NIC only recycles pages that are in place. Linux allows
 * for a device that comes to need syncs at a map, as swiotlb's do.
 */
#include "mapping.h"

/* Keeps a map from waking the syncs just before they are put to rest. */
static DEFINE_RAW_SPINLOCK(rest_lock);

void rf_wake_syncs(struct device *dev)
{
	unsigned long flags;

	raw_spin_lock_irqsave(&rest_lock, flags);
	rf_set_skips_syncs(dev, !READ_ONCE(domain_of(dev)->needs_sync));
	/* A map that finds this cleared finds the syncs awake. */
	smp_store_release(&device_of(dev)->syncs_may_rest, false);
	raw_spin_unlock_irqrestore(&rest_lock, flags);
}

static bool can_rest(struct device *dev)
{
	if (!(device_of(dev)->traits & RF_SYNCS_ONLY_RECEIVED) || !domain_of(dev)->needs_sync)
		return false;
	rf_for_each_store(store, domain_of(dev))
		if (store->ops->sync_for_cpu &&
		    (!store->ops->syncs_received || store->ops->syncs_received(store)))
			return false;
	return true;
}

/* A map that is under way may still add a copy. So the stores are asked again a grace period later. */
static void tell(struct device *dev)
{
	struct rf_device *device = device_of(dev);
	bool was_watched = READ_ONCE(device->syncs_may_rest);
	bool has_waited = was_watched && poll_state_synchronize_rcu(device->grace_period);

	if (!can_rest(dev))
		return rf_wake_syncs(dev);
	raw_spin_lock_irq(&rest_lock);
	rf_set_skips_syncs(dev, has_waited && device->syncs_may_rest);
	if (!was_watched)
		WRITE_ONCE(device->syncs_may_rest, true);
	raw_spin_unlock_irq(&rest_lock);
	if (!was_watched)
		device->grace_period = start_poll_synchronize_rcu();
}

/* The caller holds groups_lock. */
void rf_tell_of_syncs(struct rf_domain *domain)
{
	struct rf_group *group = container_of(domain, struct rf_group, domain);

	for (unsigned int i = 0; i < group->nr_devices; i++)
		tell(&group->devices[i]->dev);
}
