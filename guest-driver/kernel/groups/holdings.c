// SPDX-License-Identifier: GPL-2.0
/*
 * What drivers keep mapped. The host forecasts a switch from it, and shows what an earlier policy
 * has left in place. What a driver leaves behind when it is unbound is dropped.
 */
#include <linux/netdevice.h>

#include "groups.h"

bool rf_is_storage(struct rf_group *group)
{
	for (unsigned int i = 0; i < group->nr_devices; i++)
		if (!rf_is_disk(group->devices[i]))
			return false;
	return true;
}

bool rf_is_sure_to_keep(struct rf_group *group, u32 exposure)
{
	if (group->is_lent)
		return exposure & RINGFENCE_EXPOSES_ITSELF;
	return rf_domain_lasting(&group->domain, exposure) && rf_has_running_nic(group);
}

/* Only a NIC's driver can be restarted, and only a disk's transfers are sure to end. */
static u32 lasting_exposure(struct rf_group *group)
{
	bool keeps_all = !rf_is_storage(group) && !rf_has_running_nic(group);
	u32 lasting = 0;

	for (u32 bit = RINGFENCE_EXPOSES_ITSELF; bit <= RINGFENCE_EXPOSES_UNCOPIED; bit <<= 1)
		if (rf_is_sure_to_keep(group, bit) ||
		    (keeps_all && rf_domain_buffers(&group->domain, bit)))
			lasting |= bit;
	return lasting;
}

void rf_holdings_report(struct rf_group *group, long dropped)
{
	u32 allowed = rf_settings_exposure(&group->frontend->settings) | rf_uncopied_exposure(group);
	u32 flags = group->domain.lacks_socket_pages ? RINGFENCE_HOLDINGS_F_NO_SOCKET_PAGES : 0;
	struct ringfence_holdings holdings = {
		.type = cpu_to_le32(RINGFENCE_T_HOLDINGS),
		.endpoint = cpu_to_le32(rf_endpoint_id(group->devices[0])),
		.lasting = cpu_to_le32(lasting_exposure(group)),
		.flags = cpu_to_le32(flags),
		.wider = cpu_to_le64(rf_domain_buffers(&group->domain, ~allowed)),
		.dropped = cpu_to_le64(dropped),
	};

	lockdep_assert_held(&group->frontend->groups_lock);
	if (dropped || holdings.lasting != group->holdings.lasting ||
	    holdings.wider != group->holdings.wider || holdings.flags != group->holdings.flags)
		rf_request(&group->frontend->transport, &holdings, sizeof(holdings), NULL, 0);
	group->holdings = holdings;
}

/* NULL unless the device is behind ringfence. */
static struct rf_group *group_behind(struct device *dev)
{
	return dev && rf_serves(dev) ? rf_group_of(dev) : NULL;
}

/* What is mapped before an interface opens will outlast its close. */
static int netdev_changed(struct notifier_block *block, unsigned long event, void *info)
{
	struct rf_group *group;

	if (event != NETDEV_PRE_UP)
		return NOTIFY_DONE;
	group = group_behind(netdev_notifier_info_to_dev(info)->dev.parent);
	if (group && READ_ONCE(group->nr_devices) == 1 && !rf_has_running_nic(group)) {
		rf_forgotten_release(&group->devices[0]->dev);
		rf_domain_note_closed(&group->domain);
	}
	return NOTIFY_DONE;
}

static bool has_driver(struct rf_group *group)
{
	for (unsigned int i = 0; i < group->nr_devices; i++)
		if (READ_ONCE(group->devices[i]->dev.driver))
			return true;
	return false;
}

/* A domain does not know whose a buffer is, so this waits for the group's last driver. */
static void drop_leftovers(struct rf_group *group, struct device *dev)
{
	long dropped = 0;

	guard(mutex)(&group->frontend->groups_lock);
	if (has_driver(group))
		return;
	if (rf_domain_buffers(&group->domain, RF_EVERY_BUFFER)) {
		/* A groupmate's driver may be starting. From here on it can map nothing. */
		rf_domain_close(&group->domain);
		if (!has_driver(group))
			dropped = rf_domain_drop(&group->domain, RF_EVERY_BUFFER);
		rf_group_start(group);
	}
	if (dropped)
		dev_warn(dev, "ringfence has unmapped %ld buffers that its driver left behind\n",
			 dropped);
	rf_domain_note_closed(&group->domain);
	rf_holdings_report(group, dropped);
}

static int device_changed(struct notifier_block *block, unsigned long event, void *dev)
{
	if (!group_behind(dev))
		return NOTIFY_DONE;
	if (event == BUS_NOTIFY_BIND_DRIVER)
		rf_note_driver(dev, ((struct device *)dev)->driver);
	if (event == BUS_NOTIFY_UNBOUND_DRIVER || event == BUS_NOTIFY_DRIVER_NOT_BOUND)
		rf_note_driver(dev, NULL);
	if (event == BUS_NOTIFY_UNBOUND_DRIVER)
		drop_leftovers(group_behind(dev), dev);
	return NOTIFY_DONE;
}

static struct notifier_block netdev_notifier = { .notifier_call = netdev_changed };
static struct notifier_block device_notifier = { .notifier_call = device_changed };

int rf_holdings_watch(void)
{
	int error = register_netdevice_notifier(&netdev_notifier);

	if (error)
		return error;
	error = bus_register_notifier(&pci_bus_type, &device_notifier);
	if (error)
		unregister_netdevice_notifier(&netdev_notifier);
	return error;
}

void rf_holdings_unwatch(void)
{
	bus_unregister_notifier(&pci_bus_type, &device_notifier);
	unregister_netdevice_notifier(&netdev_notifier);
}
