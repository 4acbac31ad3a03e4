// SPDX-License-Identifier: GPL-2.0
/* The NICs' packets, bytes and drops, which the host shows in status and uses to advise on a policy. */
#include <linux/netdevice.h>

#include "groups.h"

struct visit {
	void (*visitor)(struct net_device *netdev, void *data);
	void *data;
};

static int descend(struct device *dev, void *argument)
{
	struct visit *visit = argument;

	/* A virtio NIC's interface is a grandchild of its PCI device. */
	if (!rf_is_of_class(dev, "net"))
		return device_for_each_child(dev, visit, descend);
	if (netif_running(to_net_dev(dev)))
		visit->visitor(to_net_dev(dev), visit->data);
	return 0;
}

void rf_visit_running_interfaces(struct device *dev, void (*visitor)(struct net_device *, void *), void *data)
{
	struct visit visit = { visitor, data };

	descend(dev, &visit);
}

static void add_interface(struct net_device *netdev, void *sum)
{
	struct ringfence_traffic *total = sum;
	struct rtnl_link_stats64 stats;

	/* An interface is closed a grace period before its driver lets go of it. */
	guard(rcu)();
	if (!netif_running(netdev) || !netif_device_present(netdev))
		return;
	dev_get_stats(netdev, &stats);
	total->packets[0] += stats.tx_packets;
	total->packets[1] += stats.rx_packets;
	total->bytes[0] += stats.tx_bytes;
	total->bytes[1] += stats.rx_bytes;
	total->drops[0] += stats.tx_dropped;
	/* /proc/net/dev counts the same two as dropped. */
	total->drops[1] += stats.rx_dropped + stats.rx_missed_errors;
	total->is_known = 1;
}

/* A NIC that is down keeps its last figures. */
static void update_device(struct device *dev)
{
	struct ringfence_traffic now = {};

	rf_visit_running_interfaces(dev, add_interface, &now);
	if (now.is_known)
		rf_device_of(dev)->traffic = now;
}

void rf_traffic_update(struct rf_frontend *frontend)
{
	struct rf_group *group;

	lockdep_assert_held(&frontend->groups_lock);
	rf_for_each_group(group, frontend)
		for (unsigned int i = 0; i < group->nr_devices; i++)
			update_device(&group->devices[i]->dev);
}

void rf_traffic_read(struct rf_frontend *frontend)
{
	/* The host adds the CPUs' counters up, so only the first has these. */
	struct ringfence_counters *counters = per_cpu_ptr(frontend->transport.link.counters, 0);
	struct ringfence_traffic total = {};
	struct rf_group *group;

	guard(mutex)(&frontend->groups_lock);
	rf_for_each_group(group, frontend) {
		rf_drivers_report(group, false);
		for (unsigned int i = 0; i < group->nr_devices; i++)
			rf_visit_running_interfaces(&group->devices[i]->dev, add_interface, &total);
	}
	memcpy(counters->packets, total.packets, sizeof(total.packets));
	memcpy(counters->bytes, total.bytes, sizeof(total.bytes));
	/* The host takes the figures once it sees this change. */
	smp_store_release(&counters->traffic_readings, counters->traffic_readings + 1);
}
