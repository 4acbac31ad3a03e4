/* SPDX-License-Identifier: GPL-2.0 */
/* What the kernel files of the module share. */
#ifndef RF_FRONTEND_H
#define RF_FRONTEND_H

#include <linux/dma-map-ops.h>
#include <linux/iommu.h>
#include <linux/mutex.h>
#include <linux/pci.h>
#include <linux/virtio.h>
#include <linux/workqueue.h>

#include "../core/domain.h"

#ifndef CONFIG_ARCH_HAS_DMA_OPS
#error "this kernel ignores dma_map_ops (no CONFIG_ARCH_HAS_DMA_OPS); use its virtio_iommu driver"
#endif

struct rf_frontend {
	struct rf_link link;
	struct virtio_device *vdev;
	struct iommu_device iommu;
	/* Whether the firmware tells the IOMMU core which devices are ours. */
	bool viot;
	/* Covers the control queue. */
	struct mutex control_lock;
	struct virtqueue *control_queue;
	/* Covers `groups`; taken before control_lock. */
	struct mutex groups_lock;
	struct list_head groups;
};

/* Devices that the host cannot isolate from each other, and their domain. */
struct rf_group {
	struct rf_domain domain;
	struct rf_frontend *frontend;
	struct list_head node;
	unsigned int nr_devices;
	struct iommu_group *iommu_group;
	struct delayed_work sweep;
};

static inline struct rf_group *rf_group_of(struct device *dev)
{
	return dev_iommu_priv_get(dev);
}

/* transport.c */
int rf_transport_start(struct rf_frontend *frontend);
void rf_transport_stop(struct rf_frontend *frontend);
/* Sends a request on the control queue. `reply` is what precedes the tail. */
int rf_request(struct rf_frontend *frontend, const void *request, size_t request_size,
	       void *reply, size_t reply_size);

/* endpoint.c */
bool rf_protects(struct rf_frontend *frontend, struct pci_dev *pdev);
struct rf_group *rf_endpoint_attach(struct rf_frontend *frontend, struct pci_dev *pdev);
void rf_endpoint_detach(struct rf_group *group, struct pci_dev *pdev);

/* iommu.c */
int rf_iommu_register(struct rf_frontend *frontend);
void rf_iommu_unregister(struct rf_frontend *frontend);

/* takeover.c: runs `change` while the protected devices have no driver, then binds them again. */
int rf_with_drivers_unbound(struct rf_frontend *frontend,
			    int (*change)(struct rf_frontend *frontend), bool rebind);

/* dma_ops.c */
extern const struct dma_map_ops rf_dma_ops;

/* counters.c */
int rf_counters_share(struct rf_frontend *frontend);
extern const struct attribute_group *rf_attribute_groups[];

#endif
