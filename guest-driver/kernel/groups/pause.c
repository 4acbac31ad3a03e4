// SPDX-License-Identifier: GPL-2.0
/*
 * Making NIC drivers give up every mapping. They are stopped and opened behind the network
 * stack's back, because closing an interface would drop its routes.
 */
#include <linux/delay.h>
#include <linux/netdevice.h>
#include <linux/netpoll.h>
#include <linux/rtnetlink.h>

#include "groups.h"

#define LINK_PATIENCE (10 * HZ)
#define RTNL_PATIENCE (60 * HZ)

#define for_each_nic(nic, pause) \
	for (struct rf_paused *nic = (pause)->nics; nic < (pause)->nics + (pause)->count; nic++)

/* Returns false if a stuck driver does not give RTNL up. */
static bool lock_rtnl(void)
{
	unsigned long deadline = jiffies + RTNL_PATIENCE;

	while (!rtnl_trylock()) {
		if (time_after(jiffies, deadline))
			return false;
		fsleep(USEC_PER_MSEC);
	}
	return true;
}

bool rf_pause_begin(struct rf_pause *pause)
{
	pause->has_rtnl = pause->has_rtnl || lock_rtnl();
	return pause->has_rtnl;
}

static struct net_device *running_nic(struct device *child)
{
	struct net_device *netdev = to_net_dev(child);

	return rf_is_of_class(child, "net") && netif_running(netdev) &&
	       netif_device_present(netdev) && netdev->netdev_ops->ndo_stop &&
	       netdev->netdev_ops->ndo_open ? netdev : NULL;
}

static int is_running_nic(struct device *child, void *unused)
{
	return !!running_nic(child);
}

bool rf_has_running_nic(struct rf_group *group)
{
	for (unsigned int i = 0; i < group->nr_devices; i++)
		if (device_for_each_child(&group->devices[i]->dev, NULL, is_running_nic))
			return true;
	return false;
}

/* A console on the NIC would otherwise run the driver's poll while its rings come and go. */
static void hold_off_netpoll(struct net_device *netdev, bool holds)
{
#ifdef CONFIG_NET_POLL_CONTROLLER
	struct netpoll_info *info = rtnl_dereference(netdev->npinfo);

	if (info && holds)
		down(&info->dev_lock);
	else if (info)
		up(&info->dev_lock);
#endif
}

static void stop(struct rf_paused *nic)
{
	struct net_device *netdev = nic->netdev;

	hold_off_netpoll(netdev, true);
	/* Without a carrier, neither the watchdog nor a completion wakes a queue again. */
	netif_carrier_off(netdev);
	synchronize_net();
	netif_tx_disable(netdev);
	netdev_lock_ops(netdev);
	netdev->netdev_ops->ndo_stop(netdev);
	netdev_unlock_ops(netdev);
	nic->is_stopped = true;
}

static int pause_child(struct device *child, void *context)
{
	struct net_device *netdev = running_nic(child);
	struct rf_pause *pause = context;

	if (!netdev || pause->count == ARRAY_SIZE(pause->nics))
		return 0;
	for_each_nic(nic, pause)
		if (nic->netdev == netdev)
			return 0;
	if (!pause->count)
		pause->start = ktime_get();
	dev_hold(netdev);
	pause->nics[pause->count] = (struct rf_paused) {
		.netdev = netdev,
		.had_carrier = netif_carrier_ok(netdev),
	};
	stop(&pause->nics[pause->count++]);
	return 0;
}

void rf_pause_nics(struct rf_pause *pause, struct pci_dev *pdev)
{
	ASSERT_RTNL();
	device_for_each_child(&pdev->dev, pause, pause_child);
}

void rf_stop_nics(struct rf_pause *pause)
{
	for_each_nic(nic, pause)
		if (!nic->is_stopped)
			stop(nic);
}

int rf_open_nics(struct rf_pause *pause)
{
	int first_error = 0;

	ASSERT_RTNL();
	for_each_nic(nic, pause) {
		int error;

		if (!nic->is_stopped)
			continue;
		netdev_lock_ops(nic->netdev);
		error = nic->netdev->netdev_ops->ndo_open(nic->netdev);
		netdev_unlock_ops(nic->netdev);
		nic->is_stopped = error;
		if (!error)
			hold_off_netpoll(nic->netdev, false);
		first_error = first_error ?: error;
	}
	return first_error;
}

/* A driver that is stopped twice hangs, or frees its rings twice. */
static void close_stopped(struct net_device *netdev)
{
	static struct net_device_ops without_stop;
	const struct net_device_ops *own = netdev->netdev_ops;

	ASSERT_RTNL();
	without_stop = *own;
	without_stop.ndo_stop = NULL;
	smp_store_release(&netdev->netdev_ops, &without_stop);
	/* dev_close() holds netpoll off itself. Until then no console sends to a detached NIC. */
	netif_device_detach(netdev);
	hold_off_netpoll(netdev, false);
	dev_close(netdev);
	netif_device_attach(netdev);
	WRITE_ONCE(netdev->netdev_ops, own);
	synchronize_net();
}

void rf_resume_nics(struct rf_pause *pause)
{
	if (!pause->has_rtnl)
		return;
	rf_open_nics(pause);
	for_each_nic(nic, pause) {
		if (nic->is_stopped) {
			netdev_err(nic->netdev, "cannot be opened again, and is down now\n");
			close_stopped(nic->netdev);
		}
	}
	rtnl_unlock();
	pause->has_rtnl = false;
}

s64 rf_await_links(struct rf_pause *pause)
{
	unsigned long deadline = jiffies + LINK_PATIENCE;

	if (!pause->count)
		return 0;
	for_each_nic(nic, pause) {
		while (nic->had_carrier && netif_running(nic->netdev) &&
		       !netif_carrier_ok(nic->netdev) && time_before(jiffies, deadline))
			msleep(20);
		/* Opening does not send what is queued, and TCP does not resend that either. */
		netif_tx_schedule_all(nic->netdev);
		dev_put(nic->netdev);
	}
	pause->count = 0;
	return ktime_us_delta(ktime_get(), pause->start);
}
