// SPDX-License-Identifier: GPL-2.0
/* Which driver each protected device has, what the table says of it, and telling the host that. */
#include "../../core/drivers.h"
#include "groups.h"

/* Every virtio device has the same PCI driver. The one that maps its buffers follows from its type. */
static const char *name_of(struct pci_dev *pdev, const struct device_driver *driver)
{
	bool is_nic = pdev->class >> 8 == PCI_CLASS_NETWORK_ETHERNET;

	return is_nic && !strcmp(driver->name, "virtio-pci") ? "virtio_net" : driver->name;
}

bool rf_can_park(const struct device_driver *driver)
{
	const struct pci_driver *pci = container_of(driver, struct pci_driver, driver);

	/* iavf is believed to hang if it is frozen while its interface is up. */
	if (pci->driver_managed_dma || !strcmp(driver->name, "iavf"))
		return false;
	return (pci->suspend && pci->resume) ||
	       (driver->pm && driver->pm->freeze && driver->pm->restore);
}

static u32 copied_kinds(struct rf_group *group)
{
	u32 kinds = 0;

	lockdep_assert_held(&group->frontend->groups_lock);
	for (unsigned int i = 0; i < group->nr_devices; i++)
		kinds |= rf_copied_kinds(rf_device_of(&group->devices[i]->dev)->traits);
	return kinds;
}

static bool may_recycle(struct rf_group *group)
{
	for (unsigned int i = 0; i < group->nr_devices; i++)
		if (rf_recycled_kinds(rf_device_of(&group->devices[i]->dev)->traits))
			return true;
	return false;
}

void rf_note_driver(struct device *dev, const struct device_driver *driver)
{
	const char *name = driver ? name_of(to_pci_dev(dev), driver) : "";
	const struct rf_driver *row = rf_driver_find(name);
	struct rf_device *device = rf_device_of(dev);
	struct ringfence_driver *report = &device->report;

	guard(mutex)(&device->group->frontend->groups_lock);
	rf_forgotten_release(dev);
	device->traits = row->traits;
	device->group->domain.copies_for_disk = copied_kinds(device->group) & RINGFENCE_KIND_READS;
	device->group->domain.may_recycle = may_recycle(device->group);
	rf_tell_of_syncs(&device->group->domain);
	set_dma_ops(dev, row->traits & RF_FORGETS_UNMAPS ? &rf_forgetful_ops : &rf_dma_ops);

	report->copied = cpu_to_le32(rf_copied_kinds(row->traits));
	report->in_place = cpu_to_le32(rf_in_place_kinds(row->traits));
	report->flags = cpu_to_le32(driver && rf_can_park(driver) ? RINGFENCE_DRIVER_F_CAN_PARK : 0);
	strscpy_pad(report->name, name, sizeof(report->name));
	strscpy_pad(report->reason, row->reason, sizeof(report->reason));
	memset(&device->traffic, 0, sizeof(device->traffic));
	report->traffic_phys = cpu_to_le64(virt_to_phys(&device->traffic));
	device->is_reported = false;
	rf_drivers_report(device->group, false);
}

void rf_drivers_report(struct rf_group *group, bool was_reset)
{
	__le64 maps_in_place = cpu_to_le64(rf_sum(group->domain.maps_in_place));

	lockdep_assert_held(&group->frontend->groups_lock);
	for (unsigned int i = 0; i < group->nr_devices; i++) {
		struct rf_device *device = rf_device_of(&group->devices[i]->dev);
		struct ringfence_driver *report = &device->report;

		if (device->is_reported && !was_reset && report->maps_in_place == maps_in_place)
			continue;
		report->type = cpu_to_le32(RINGFENCE_T_DRIVER);
		report->endpoint = cpu_to_le32(rf_endpoint_id(group->devices[i]));
		report->maps_in_place = maps_in_place;
		device->is_reported = !rf_request(&group->frontend->transport, report, sizeof(*report), NULL, 0);
	}
}

u32 rf_uncopied_exposure(struct rf_group *group)
{
	u32 exposure = rf_settings_exposure(&group->frontend->settings);

	return exposure & RINGFENCE_EXPOSES_UNCOPIED && !copied_kinds(group) ? RF_EXPOSES_PAGES : 0;
}
