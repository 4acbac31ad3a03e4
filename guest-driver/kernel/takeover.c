// SPDX-License-Identifier: GPL-2.0
/*
 * A device's DMA operations cannot change under its driver. So the protected devices lose their
 * drivers first, and their locks keep any other from binding until the change is made.
 */
#include "frontend.h"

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
		if (count < RF_MAX_DEVICES && rf_protects(frontend, pdev)) {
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
