// SPDX-License-Identifier: GPL-2.0
/*
 * Taking the device from Linux's own virtio_iommu, which gets it first where it is built in.
 * That driver crashes if it is unbound with devices behind it, and leaves its DMA API on them.
 * So they are removed from the PCI bus first, and found anew afterwards.
 */
#include <linux/virtio_ids.h>

#include "groups.h"

#define STOCK_DRIVER "virtio_iommu"

/* The devices on the IOMMU's bus, by their function numbers. */
struct neighbours {
	struct pci_dev *behind[RF_ENDPOINT_IDS], *held_back[RF_ENDPOINT_IDS];
};

static struct virtio_driver *ours;
/* A device that we give back to the stock driver is not taken again. */
static bool is_giving_back;

static bool is_behind(struct pci_dev *pdev, struct device *iommu)
{
	struct iommu_device *its = pdev->dev.iommu ? pdev->dev.iommu->iommu_dev : NULL;

	return its && its->dev && its->dev->parent == iommu;
}

/* A device without a driver stays locked, because to get one would put it behind the IOMMU. */
static bool find_neighbours(struct neighbours *found, struct pci_bus *bus, struct device *iommu)
{
	bool are_free = true;

	for (unsigned int function = 0; function < RF_ENDPOINT_IDS; function++) {
		struct pci_dev *pdev = pci_get_slot(bus, function);

		if (!pdev)
			continue;
		device_lock(&pdev->dev);
		if (is_behind(pdev, iommu)) {
			found->behind[function] = pci_dev_get(pdev);
			are_free &= !rf_is_in_use(pdev, true);
		} else if (!pdev->dev.driver) {
			found->held_back[function] = pdev;
			continue;
		}
		device_unlock(&pdev->dev);
		pci_dev_put(pdev);
	}
	return are_free;
}

static bool release(struct pci_bus *bus, struct device *iommu)
{
	struct neighbours *found = kzalloc(sizeof(*found), GFP_KERNEL);
	bool are_free;

	if (!found)
		return false;
	pci_lock_rescan_remove();
	are_free = find_neighbours(found, bus, iommu);
	for (unsigned int function = RF_ENDPOINT_IDS; function--;) {
		/* Ask once more, because the search may have taken seconds. */
		if (are_free && found->behind[function])
			are_free = !rf_is_in_use(found->behind[function], true);
		if (are_free && found->behind[function])
			pci_stop_and_remove_bus_device(found->behind[function]);
		pci_dev_put(found->behind[function]);
	}
	if (are_free)
		device_release_driver(iommu);
	for (unsigned int function = 0; function < RF_ENDPOINT_IDS; function++) {
		if (found->held_back[function])
			device_unlock(&found->held_back[function]->dev);
		pci_dev_put(found->held_back[function]);
	}
	pci_unlock_rescan_remove();
	kfree(found);
	return are_free;
}

static bool has_stock_driver(struct device *dev)
{
	return dev_to_virtio(dev)->id.device == VIRTIO_ID_IOMMU && dev->driver &&
	       !strcmp(dev->driver->name, STOCK_DRIVER);
}

static int take_if_ours(struct device *dev, void *unused)
{
	struct pci_bus *bus;
	bool is_wanted;

	device_lock(dev);
	is_wanted = has_stock_driver(dev) && dev_is_pci(dev->parent) &&
		    rf_lanes_of(dev_to_virtio(dev));
	device_unlock(dev);
	if (!is_wanted)
		return 0;
	bus = to_pci_dev(dev->parent)->bus;
	if (release(bus, dev) && device_driver_attach(&ours->driver, dev)) {
		WRITE_ONCE(is_giving_back, true);
		if (device_attach(dev) <= 0)
			dev_err(dev, "has no driver now, so DMA stays blocked\n");
		WRITE_ONCE(is_giving_back, false);
	}
	pci_lock_rescan_remove();
	pci_rescan_bus(bus);
	pci_unlock_rescan_remove();
	return 0;
}

static void take_all(struct work_struct *work)
{
	bus_for_each_dev(ours->driver.bus, NULL, NULL, take_if_ours);
}
static DECLARE_WORK(taking, take_all);

static int device_changed(struct notifier_block *block, unsigned long event, void *dev)
{
	if (event == BUS_NOTIFY_BOUND_DRIVER && has_stock_driver(dev) && !READ_ONCE(is_giving_back))
		queue_work(rf_workqueue, &taking);
	return NOTIFY_DONE;
}

static struct notifier_block notifier = { .notifier_call = device_changed };

int rf_stock_watch(struct virtio_driver *driver)
{
	int error;

	ours = driver;
	error = bus_register_notifier(ours->driver.bus, &notifier);
	if (error)
		return error;
	queue_work(rf_workqueue, &taking);
	flush_work(&taking);
	return 0;
}

void rf_stock_unwatch(void)
{
	bus_unregister_notifier(ours->driver.bus, &notifier);
	cancel_work_sync(&taking);
}
