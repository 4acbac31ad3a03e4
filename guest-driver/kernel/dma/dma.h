/* SPDX-License-Identifier: GPL-2.0 */
/* The DMA API of a protected device, and what it has to know of devices and their groups. */
#ifndef RF_DMA_H
#define RF_DMA_H

#include <linux/dma-map-ops.h>
#include <linux/iommu.h>
#include <linux/pci.h>
#include <linux/xarray.h>

#include "../../core/setup.h"
#include "../compat.h"

/* The host's limit on endpoints. */
#define RF_MAX_DEVICES 32

struct rf_forgotten {
	/* The physical address of each I/O page's receive page, plus that page's order. */
	struct xarray pages;
	/* The array's lock covers both numbers. */
	unsigned long count, next_search;
};

/* Devices that the host cannot isolate from each other, and their domain. */
struct rf_group {
	struct rf_domain domain;
	struct rf_frontend *frontend;
	struct list_head node;
	unsigned int nr_devices;
	struct pci_dev *devices[RF_MAX_DEVICES];
	struct iommu_group *iommu_group;
	/* While VFIO has it, `domain` is empty. Without a `user_domain` it is blocked meanwhile. */
	bool is_lent;
	struct iommu_domain *user_domain;
	/* Where the host has its devices. */
	u32 host_domain;
	/* What the host was last told. */
	struct ringfence_holdings holdings;
	/* What the group had mapped, while the guest sleeps. */
	struct rf_keepsake *keepsake;
};

/* A protected device. The IOMMU core keeps it for us, as the device's private data. */
struct rf_device {
	struct rf_group *group;
	/* The traits of the device's driver, from the table. */
	u32 traits;
	/* Set by syncs.c, and cleared by the next map of a buffer that the device can write. */
	bool syncs_may_rest;
	/* The next three are covered by groups_lock. This grace period began when that was set. */
	unsigned long grace_period;
	struct ringfence_driver report;
	bool is_reported;
	struct rf_forgotten forgotten;
	/* The host reads this in place. groups_lock covers the writes. */
	struct ringfence_traffic traffic;
};

static inline struct rf_device *rf_device_of(struct device *dev)
{
	return dev_iommu_priv_get(dev);
}

static inline struct rf_group *rf_group_of(struct device *dev)
{
	return rf_device_of(dev)->group;
}

/* dma_ops.c */
extern const struct dma_map_ops rf_dma_ops;
/* The drivers of forgotten.c get these, so that no other driver pays for their habit. */
extern const struct dma_map_ops rf_forgetful_ops;

static inline bool rf_serves(struct device *dev)
{
	const struct dma_map_ops *ops = get_dma_ops(dev);

	return ops == &rf_dma_ops || ops == &rf_forgetful_ops;
}

/* forgotten.c: unmapping for a driver that frees its receive pages without doing that. */
void rf_forgotten_init(struct rf_forgotten *forgotten);
/* Unmaps what the group's drivers have freed by now. */
void rf_forgotten_sweep(struct rf_group *group);
/* The device's driver has gone, or has stopped its interface. Unmaps all the receive pages that it had. */
void rf_forgotten_release(struct device *dev);

#endif
