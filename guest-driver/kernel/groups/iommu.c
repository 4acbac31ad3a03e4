// SPDX-License-Identifier: GPL-2.0
/*
 * Registration with the IOMMU core. It tells us of each PCI device before a driver binds, and
 * with a VIOT it holds drivers back until we are there. The default domain is of the platform
 * type, which leaves the DMA API to rf_dma_ops; the others are for VFIO.
 */
#include <linux/module.h>

#include "groups.h"

/* probe_device gets no pointer to its IOMMU, and a guest has one ringfence device. */
static struct rf_frontend *registered;

/* amdgpu's debugfs calls it unchecked. All groups share the default domain, so it has no answer. */
static phys_addr_t no_translation(struct iommu_domain *domain, dma_addr_t address)
{
	return 0;
}

static const struct iommu_domain_ops default_domain_ops = {
	.attach_dev = rf_attach_default,
	.iova_to_phys = no_translation,
	RF_FREE_DEFAULT_MEMBER
};

static const struct iommu_domain_ops blocked_domain_ops = {
	.attach_dev = rf_attach_blocked,
	RF_FREE_BLOCKED_MEMBER
};

static struct iommu_domain *create_user_domain(struct device *dev)
{
	return rf_user_domain_create(registered);
}

RF_DEFINE_DOMAINS(default_domain_ops, blocked_domain_ops, create_user_domain)

static bool is_capable(struct device *dev, enum iommu_cap capability)
{
	return capability == IOMMU_CAP_CACHE_COHERENCY;
}

static void get_resv_regions(struct device *dev, struct list_head *regions)
{
	const struct rf_geometry *geometry = &rf_group_of(dev)->domain.space.geometry;

	for (unsigned int i = 0; i < geometry->nr_holes; i++) {
		u64 first = geometry->holes[i].first, pages = geometry->holes[i].last - first + 1;
		struct iommu_resv_region *region;

		region = iommu_alloc_resv_region(first << PAGE_SHIFT, pages << PAGE_SHIFT, 0,
						 IOMMU_RESV_RESERVED, GFP_KERNEL);
		if (region)
			list_add_tail(&region->list, regions);
	}
}

/*
 * At a rescan, Linux would give the BARs new addresses. With pci=nocrs those lie outside the
 * windows of a VMM such as cloud-hypervisor, which then does not follow.
 */
static void keep_bar_addresses(struct pci_dev *pdev)
{
	for (int bar = 0; bar < PCI_STD_NUM_BARS; bar++) {
		struct resource *resource = &pdev->resource[bar];

		if (resource->start && !resource->parent && !(resource->flags & IORESOURCE_UNSET))
			pci_claim_resource(pdev, bar);
	}
}

static struct iommu_device *probe_device(struct device *dev)
{
	int error;

	if (!registered || !dev_is_pci(dev))
		return ERR_PTR(-ENODEV);
	error = rf_endpoint_attach(registered, to_pci_dev(dev));
	if (error)
		return ERR_PTR(error);
	if (!registered->viot)
		keep_bar_addresses(to_pci_dev(dev));
	/* The link shuts the device down ahead of the IOMMU, because a disk needs DMA to shut down. */
	if (!device_link_add(dev, &registered->transport.vdev->dev, DL_FLAG_STATELESS))
		dev_err(dev, "ringfence cannot link to it, so its shutdown may lack DMA\n");
	return &registered->iommu;
}

static void release_device(struct device *dev)
{
	device_link_remove(dev, &rf_group_of(dev)->frontend->transport.vdev->dev);
	set_dma_ops(dev, NULL);
	rf_endpoint_detach(to_pci_dev(dev));
}

static struct iommu_group *device_group(struct device *dev)
{
	return iommu_group_ref_get(rf_group_of(dev)->iommu_group);
}

static const struct iommu_ops iommu_ops = {
	.owner = THIS_MODULE,
	RF_DOMAIN_MEMBERS(create_user_domain)
	.capable = is_capable,
	.get_resv_regions = get_resv_regions,
	.probe_device = probe_device,
	.release_device = release_device,
	.device_group = device_group,
};

static int register_now(struct rf_frontend *frontend)
{
	/* Without a firmware node, the core offers us every device. */
	return iommu_device_register(&frontend->iommu, &iommu_ops,
				     frontend->viot ? frontend->transport.vdev->dev.parent : NULL);
}

static int unregister_now(struct rf_frontend *frontend)
{
	iommu_device_unregister(&frontend->iommu);
	return 0;
}

int rf_iommu_register(struct rf_frontend *frontend)
{
	struct device *dev = &frontend->transport.vdev->dev;
	int error;

	if (rf_has_disk_in_use(frontend))
		return -EBUSY;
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
