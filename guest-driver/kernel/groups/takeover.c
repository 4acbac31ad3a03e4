// SPDX-License-Identifier: GPL-2.0
/*
 * A device's DMA operations cannot change under its driver. So the protected devices lose their
 * drivers first, and their locks keep any other from binding until the change is made.
 */
#include <linux/blkdev.h>
#include <linux/delay.h>

#include "groups.h"

/* udev opens each new disk for a moment. */
#define GLANCE_PATIENCE (2 * HZ)

/* A hidden disk is one path of another, whose users cannot be seen from here. */
static int has_disk_user(struct device *dev, void *unused)
{
	struct block_device *disk = rf_is_of_class(dev, "block") ? dev_to_bdev(dev) : NULL;

	return (disk && (atomic_read(&disk->bd_openers) || disk->bd_disk->flags & GENHD_FL_HIDDEN)) ||
	       device_for_each_child(dev, NULL, has_disk_user);
}

static int has_nic_user(struct device *dev, void *unused)
{
	return (rf_is_of_class(dev, "net") && netif_running(to_net_dev(dev))) ||
	       device_for_each_child(dev, NULL, has_nic_user);
}

/* vfio-pci lets go only when its process does. */
static bool is_for_a_process(struct pci_dev *pdev)
{
	struct pci_driver *driver = READ_ONCE(pdev->driver);

	return driver && driver->driver_managed_dma;
}

bool rf_is_in_use(struct pci_dev *pdev, bool counts_all)
{
	unsigned long deadline = jiffies + GLANCE_PATIENCE;
	bool is_in_use;

	while ((is_in_use = has_disk_user(&pdev->dev, NULL)) && time_before(jiffies, deadline))
		msleep(20);
	is_in_use |= counts_all && (has_nic_user(&pdev->dev, NULL) || is_for_a_process(pdev));
	if (is_in_use)
		pci_err(pdev, "is in use, so ringfence does not take it over; load ringfence.ko from the initramfs\n");
	return is_in_use;
}

bool rf_has_disk_in_use(struct rf_frontend *frontend)
{
	struct pci_dev *pdev = NULL;
	bool found = false;

	for_each_pci_dev(pdev)
		found |= pdev->dev.driver && rf_protects(frontend, pdev) && rf_is_in_use(pdev, false);
	return found;
}

static void lock_unbound(struct device *dev)
{
	for (;;) {
		device_release_driver(dev);
		device_lock(dev);
		if (!dev->driver)
			return;
		device_unlock(dev);
	}
}

int rf_with_drivers_unbound(struct rf_frontend *frontend,
			    int (*change)(struct rf_frontend *frontend), bool rebind)
{
	struct pci_dev *devices[RF_MAX_DEVICES], *pdev = NULL;
	unsigned int count = 0;
	int error;

	for_each_pci_dev(pdev) {
		/* A host that has stopped answering cannot say which devices are ours. */
		if (count < RF_MAX_DEVICES && (rf_serves(&pdev->dev) || rf_protects(frontend, pdev))) {
			devices[count++] = pci_dev_get(pdev);
			lock_unbound(&pdev->dev);
		}
	}

	error = change(frontend);

	for (unsigned int i = 0; i < count; i++)
		device_unlock(&devices[i]->dev);
	for (unsigned int i = 0; i < count; i++) {
		if (rebind && !error && device_attach(&devices[i]->dev) < 0)
			pci_dbg(devices[i], "its driver will bind later, or not at all\n");
		pci_dev_put(devices[i]);
	}
	return error;
}
