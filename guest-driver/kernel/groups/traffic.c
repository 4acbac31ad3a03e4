// SPDX-License-Identifier: GPL-2.0
/*
 * The NICs' packets and bytes, by which the host advises on a policy. A driver may read many
 * registers for them, so they are read only when the host asks.
 */
#include <linux/netdevice.h>
#include <linux/rtnetlink.h>

#include "groups.h"

static int add_traffic(struct device *dev, void *sum)
{
	struct rtnl_link_stats64 *total = sum, stats;

	/* A virtio NIC's interface is a grandchild of its PCI device. */
	if (!rf_is_of_class(dev, "net"))
		return device_for_each_child(dev, sum, add_traffic);
	if (!netif_running(to_net_dev(dev)) || !netif_device_present(to_net_dev(dev)))
		return 0;
	dev_get_stats(to_net_dev(dev), &stats);
	total->tx_packets += stats.tx_packets;
	total->rx_packets += stats.rx_packets;
	total->tx_bytes += stats.tx_bytes;
	total->rx_bytes += stats.rx_bytes;
	return 0;
}

void rf_traffic_read(struct rf_frontend *frontend)
{
	/* The host adds the CPUs' counters up, so only the first has these. */
	struct ringfence_counters *counters = per_cpu_ptr(frontend->transport.link.counters, 0);
	struct rtnl_link_stats64 total = {};
	struct rf_group *group;

	guard(mutex)(&frontend->groups_lock);
	rf_for_each_group(group, frontend)
		rf_drivers_report(group, false);
	if (!rf_lock_rtnl())
		return;
	rf_for_each_group(group, frontend)
		for (unsigned int i = 0; i < group->nr_devices; i++)
			add_traffic(&group->devices[i]->dev, &total);
	rtnl_unlock();
	counters->packets[0] = total.tx_packets;
	counters->packets[1] = total.rx_packets;
	counters->bytes[0] = total.tx_bytes;
	counters->bytes[1] = total.rx_bytes;
	/* The host takes the figures once it sees this change. */
	smp_store_release(&counters->traffic_readings, counters->traffic_readings + 1);
}
