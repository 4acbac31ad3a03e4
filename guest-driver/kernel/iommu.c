// SPDX-License-Identifier: GPL-2.0
/*
 * Registration with the IOMMU core. It tells us of each PCI device before a driver binds, and
 * with a VIOT it holds drivers back until we are there. The default domain is of the platform
 * type, which leaves the DMA API to rf_dma_ops.
 */
#include <linux/module.h>

#include "frontend.h"

/* probe_device gets no pointer to its IOMMU, and a guest has one ringfence device. */
static struct rf_frontend *registered;

static int platform_attach(RF_ATTACHMENT)
{
	set_dma_ops(dev, &rf_dma_ops);
	return 0;
}

static const struct iommu_domain_ops platform_domain_ops = {
	.attach_dev = platform_attach,
	RF_FREE_DOMAIN_MEMBER
};

RF_DEFINE_DEFAULT_DOMAIN(platform_domain_ops);

static struct iommu_device *probe_device(struct device *dev)
{
	struct rf_group *group;

	if (!registered || !dev_is_pci(dev))
		return ERR_PTR(-ENODEV);
	group = rf_endpoint_attach(registered, to_pci_dev(dev));
	if (IS_ERR(group))
		return ERR_CAST(group);
	dev_iommu_priv_set(dev, group);
	return &registered->iommu;
}

static void release_device(struct device *dev)
{
	set_dma_ops(dev, NULL);
	rf_endpoint_detach(rf_group_of(dev), to_pci_dev(dev));
}

static struct iommu_group *device_group(struct device *dev)
{
	return iommu_group_ref_get(rf_group_of(dev)->iommu_group);
}

static const struct iommu_ops iommu_ops = {
	.owner = THIS_MODULE,
	RF_DEFAULT_DOMAIN_MEMBERS(platform_domain_ops),
	.probe_device = probe_device,
	.release_device = release_device,
	.device_group = device_group,
};

static int register_now(struct rf_frontend *frontend)
{
	/* Without a firmware node, the core offers us every device. */
	return iommu_device_register(&frontend->iommu, &iommu_ops,
				     frontend->viot ? frontend->vdev->dev.parent : NULL);
}

static int unregister_now(struct rf_frontend *frontend)
{
	iommu_device_unregister(&frontend->iommu);
	return 0;
}

int rf_iommu_register(struct rf_frontend *frontend)
{
	struct device *dev = &frontend->vdev->dev;
	int error;

	if (cmpxchg(&registered, NULL, frontend))
		return dev_err_probe(dev, -EBUSY, "a guest can have only one ringfence device\n");
	error = iommu_device_sysfs_add(&frontend->iommu, dev, NULL, KBUILD_MODNAME);
	if (!error) {
		rf_iommu_registered();
		error = rf_with_drivers_unbound(frontend, register_now, true);
		if (error)
			iommu_device_sysfs_remove(&frontend->iommu);
	}
	if (error)
		registered = NULL;
	return error;
}

void rf_iommu_unregister(struct rf_frontend *frontend)
{
	rf_with_drivers_unbound(frontend, unregister_now, false);
	iommu_device_sysfs_remove(&frontend->iommu);
	registered = NULL;
}
