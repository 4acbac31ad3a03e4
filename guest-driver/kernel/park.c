// SPDX-License-Identifier: GPL-2.0
/*
 * Parking. While the rest of the guest runs on, the protected devices and then the IOMMU go through
 * their callbacks for hibernation. The host can then save the guest without any state of theirs,
 * and give it other devices of the same model.
 */
#include <linux/delay.h>
#include <linux/if_vlan.h>
#include <linux/netdevice.h>
#include <linux/pm_runtime.h>
#include <linux/rtnetlink.h>
#include <linux/virtio_config.h>
#include <net/sch_generic.h>

#include "instance.h"

#ifdef CONFIG_PM_SLEEP

#define AT(field) (RINGFENCE_CONFIG_OFFSET + offsetof(struct ringfence_config, field))
#define GLANCE_US 250
/* A copper link takes a few seconds to negotiate. */
#define LINK_PATIENCE (10 * HZ)

struct lot {
	struct pci_dev *devices[RF_MAX_DEVICES];
	unsigned int count, frozen;
	/* The endpoint of the first device that has failed. */
	u8 culprit;
};

static int blame(struct lot *lot, struct pci_dev *pdev, int error)
{
	if (error)
		pci_err(pdev, "its driver has failed to park or to wake (%d)\n", error);
	if (error && !lot->culprit)
		lot->culprit = rf_endpoint_id(pdev);
	return error;
}

/* The devices' locks keep drivers from coming and going. RTNL stays free, as those callbacks take it. */
static void lock_devices(struct lot *lot)
{
	struct pci_dev *pdev = NULL;

	for_each_pci_dev(pdev) {
		if (lot->count < RF_MAX_DEVICES && rf_serves(&pdev->dev)) {
			lot->devices[lot->count++] = pci_dev_get(pdev);
			/* As in a hibernation, a device must not go idle or wake by itself meanwhile. */
			pm_runtime_get_sync(&pdev->dev);
			device_lock(&pdev->dev);
		}
	}
}

static void unlock_devices(struct lot *lot)
{
	for (unsigned int i = 0; i < lot->count; i++) {
		device_unlock(&lot->devices[i]->dev);
		pm_runtime_put(&lot->devices[i]->dev);
		pci_dev_put(lot->devices[i]);
	}
}

static int freeze_device(struct device *dev)
{
	int error;

	if (dev->driver && !rf_can_park(dev->driver))
		return -EOPNOTSUPP;
	error = dev->bus->pm->freeze(dev);
	if (error)
		return error;
	error = dev->bus->pm->freeze_noirq(dev);
	if (error)
		dev->bus->pm->thaw(dev);
	return error;
}

/*
 * e1000e leaves some NICs receiving while it freezes them, and does not clear its ring when it restores
 * them. A descriptor that was written in between would stop all reception. A restart makes a new ring.
 */
static void renew_rings(struct pci_dev *pdev)
{
	struct rf_pause pause = {};

	if (strcmp(dev_driver_string(&pdev->dev), "e1000e") || !rf_pause_begin(&pause))
		return;
	rf_pause_nics(&pause, pdev);
	rf_resume_nics(&pause);
	rf_await_links(&pause);
}

static int add_vlan(struct net_device *vlan, int id, void *context)
{
	struct net_device *netdev = context;

	return netdev->netdev_ops->ndo_vlan_rx_add_vid(netdev, htons(ETH_P_8021Q), id);
}

/* virtio-net does not tell a restored NIC its address and its VLANs, so that would drop their packets. */
static void renew_filters(struct net_device *netdev, void *unused)
{
	struct sockaddr address = { .sa_family = netdev->type };

	if (strcmp(dev_driver_string(netdev->dev.parent), "virtio_net"))
		return;
	memcpy(address.sa_data, netdev->dev_addr, ETH_ALEN);
	rtnl_lock();
	netdev_lock_ops(netdev);
	if (netdev->netdev_ops->ndo_set_mac_address(netdev, &address))
		netdev_warn(netdev, "its NIC has not taken its address\n");
	if (netdev->features & NETIF_F_HW_VLAN_CTAG_FILTER)
		vlan_for_each(netdev, add_vlan, netdev);
	netdev_unlock_ops(netdev);
	rtnl_unlock();
}

/* This never thaws a device: after a thaw, some drivers take theirs for unchanged. */
static void restore_devices(struct lot *lot)
{
	for (unsigned int i = 0; i < lot->frozen; i++) {
		struct device *dev = &lot->devices[i]->dev;

		if (blame(lot, lot->devices[i], dev->bus->pm->restore_noirq(dev) ?: dev->bus->pm->restore(dev)))
			continue;
		renew_rings(lot->devices[i]);
		rf_visit_running_interfaces(dev, renew_filters, NULL);
	}
}

static void count_link(struct net_device *netdev, void *links)
{
	/* An interface sends nothing until the kernel has followed its carrier, and started its queues. */
	*(unsigned int *)links += netif_carrier_ok(netdev) && netif_oper_up(netdev) &&
				  !qdisc_tx_changing(netdev);
}

static unsigned int links_of(struct lot *lot)
{
	unsigned int links = 0;

	for (unsigned int i = 0; i < lot->count; i++)
		rf_visit_running_interfaces(&lot->devices[i]->dev, count_link, &links);
	return links;
}

static void announce(struct net_device *netdev, void *unused)
{
	netdev_notify_peers(netdev);
}

/* Switches have to learn where the NICs' addresses are now. That takes the links which there were before. */
static void announce_when_linked(struct lot *lot, unsigned int links)
{
	unsigned long deadline = jiffies + LINK_PATIENCE;

	while (links_of(lot) < links && time_before(jiffies, deadline))
		usleep_range(GLANCE_US, 2 * GLANCE_US);
	for (unsigned int i = 0; i < lot->frozen; i++)
		rf_visit_running_interfaces(&lot->devices[i]->dev, announce, NULL);
}

static bool freeze_devices(struct lot *lot)
{
	for (; lot->frozen < lot->count; lot->frozen++)
		if (blame(lot, lot->devices[lot->frozen], freeze_device(&lot->devices[lot->frozen]->dev)))
			return false;
	return true;
}

/* The IOMMU has no interrupt while it is frozen. Returns whether it works again. */
static bool stay_parked(struct virtio_device *vdev)
{
	virtio_cwrite8(vdev, AT(park_state), RINGFENCE_PARK_PARKED);
	while (virtio_cread8(vdev, AT(wants_park)) == 1)
		usleep_range(GLANCE_US, 2 * GLANCE_US);
	return !virtio_device_restore(vdev);
}

static u8 park_and_wake(struct rf_instance *instance, struct lot *lot)
{
	struct virtio_device *vdev = instance->frontend.transport.vdev;
	unsigned int links = links_of(lot);
	bool has_parked = freeze_devices(lot) && !virtio_device_freeze(vdev);
	bool has_iommu = !has_parked || stay_parked(vdev);

	/* Without the IOMMU, a driver would only wait for DMA that never comes. */
	if (has_iommu) {
		restore_devices(lot);
		announce_when_linked(lot, lot->culprit ? 0 : links);
	}
	if (!has_parked)
		return RINGFENCE_PARK_REFUSED;
	return has_iommu && !lot->culprit ? RINGFENCE_PARK_AWAKE : RINGFENCE_PARK_BROKEN;
}

void rf_follow_park(struct work_struct *work)
{
	struct rf_instance *instance = container_of(work, struct rf_instance, park);
	struct virtio_device *vdev = instance->frontend.transport.vdev;
	struct lot lot = {};
	u8 state;

	if (virtio_cread8(vdev, AT(wants_park)) != 1)
		return;
	/* In a sleep, the work queue stands still by itself. */
	flush_work(&instance->switcher.follow_offer);
	cancel_delayed_work_sync(&instance->switcher.upkeep);
	flush_delayed_work(&instance->frontend.recover);
	rf_kicker_park(true);
	lock_devices(&lot);
	state = park_and_wake(instance, &lot);
	unlock_devices(&lot);
	rf_kicker_park(false);
	virtio_cwrite8(vdev, AT(park_culprit), lot.culprit);
	virtio_cwrite8(vdev, AT(park_state), state);
	queue_delayed_work(rf_workqueue, &instance->switcher.upkeep, 0);
}

#else

void rf_follow_park(struct work_struct *work)
{
}

#endif
