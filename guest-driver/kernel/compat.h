/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The differences between the kernels that the module builds on. Distributions backport features
 * one at a time, so nothing here goes by version: each RF_HAS_X is the answer to a test in probes.c.
 */
#ifndef RF_COMPAT_H
#define RF_COMPAT_H

#include <linux/dma-map-ops.h>
#include <linux/hrtimer.h>
#include <linux/iommu.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/virtio_config.h>

#include "kernel_features.h"

#ifndef RF_HAS_MUTEX_GUARD
#error "this kernel lacks guard(mutex), which came with Linux 6.5 and 6.1.79"
#endif

#ifndef CONFIG_IOMMU_API
#error "this kernel lacks the IOMMU core (no CONFIG_IOMMU_API); build the frontend into it"
#endif

#ifdef RF_HAS_BUS_SET_IOMMU
#error "this kernel lacks an iommu_device_register() that probes the buses, which came with Linux 6.1"
#endif

#if !defined(CONFIG_ARCH_HAS_DMA_OPS) && !defined(CONFIG_DMA_OPS)
#error "this kernel ignores dma_map_ops (no CONFIG_ARCH_HAS_DMA_OPS); build the frontend into it"
#endif

/* The parameters that say what is to be mapped, its address, and the names of the operations. */
#ifdef RF_HAS_MAP_PHYS
#define RF_BUFFER phys_addr_t phys
#define RF_BUFFER_ARGUMENTS phys
#define rf_buffer_phys() phys
#define rf_map_op map_phys
#define rf_unmap_op unmap_phys
#else
#define RF_BUFFER struct page *page, unsigned long offset
#define RF_BUFFER_ARGUMENTS page, offset
#define rf_buffer_phys() (page_to_phys(page) + offset)
#define rf_map_op map_page
#define rf_unmap_op unmap_page
#endif

/* Without the attribute, a device's memory comes only through map_resource. */
#ifdef DMA_ATTR_MMIO
#define rf_is_device_memory(attrs) ((attrs) & DMA_ATTR_MMIO)
#else
#define rf_is_device_memory(attrs) false
#endif

/* Where a kernel lacks it, bounce knows such buffers by their pins and their whole pages. */
#ifndef DMA_ATTR_REQUIRE_COHERENT
#define DMA_ATTR_REQUIRE_COHERENT 0
#endif

/* Without the flag, Linux makes every sync. */
static inline void rf_set_skips_syncs(struct device *dev, bool skips)
{
#if defined(CONFIG_DMA_NEED_SYNC) && defined(RF_HAS_SKIP_SYNC_FLAG)
	dev_assign_dma_skip_sync(dev, skips);
#elif defined(CONFIG_DMA_NEED_SYNC) && defined(RF_HAS_SKIP_SYNC_MEMBER)
	/* Other flags share its byte. */
	if (dev->dma_skip_sync != skips)
		dev->dma_skip_sync = skips;
#endif
}

#ifndef RF_HAS_ALLOC_PAGES_OP
#define alloc_pages_op alloc_pages
#endif

#ifdef RF_HAS_ATTACH_OLD_DOMAIN
#define RF_ATTACHMENT struct iommu_domain *domain, struct device *dev, struct iommu_domain *old
#else
#define RF_ATTACHMENT struct iommu_domain *domain, struct device *dev
#endif

/*
 * The core needs a default domain that leaves DMA to us, a blocked one, and those for VFIO. Each
 * kind has a member of its own in a newer iommu_ops. Without that, it comes from domain_alloc.
 */
#if defined(RF_HAS_DEFAULT_DOMAIN) && defined(IOMMU_DOMAIN_PLATFORM)
#define RF_DEFAULT_IS_STATIC
#define RF_DEFINE_DEFAULT(default_ops) \
	static struct iommu_domain rf_default_domain = { \
		.type = IOMMU_DOMAIN_PLATFORM, \
		.ops = &(default_ops), \
	};
#define RF_DEFAULT_MEMBER .default_domain = &rf_default_domain,
#define RF_FREE_DEFAULT_MEMBER
#else
#define RF_DEFINE_DEFAULT(default_ops)
#define RF_DEFAULT_MEMBER
#define RF_FREE_DEFAULT_MEMBER .free = rf_domain_free,
#endif

#ifdef RF_HAS_BLOCKED_DOMAIN
#define RF_DEFINE_BLOCKED(blocked_ops) \
	static struct iommu_domain rf_blocked_domain = { \
		.type = IOMMU_DOMAIN_BLOCKED, \
		.ops = &(blocked_ops), \
	};
#define RF_BLOCKED_MEMBER .blocked_domain = &rf_blocked_domain,
#define RF_FREE_BLOCKED_MEMBER
#else
#define RF_DEFINE_BLOCKED(blocked_ops)
#define RF_BLOCKED_MEMBER
#define RF_FREE_BLOCKED_MEMBER .free = rf_domain_free,
#endif

/* Without a static default domain, the core would ask domain_alloc_paging for that one too. */
#if defined(RF_HAS_DOMAIN_ALLOC_PAGING) && defined(RF_DEFAULT_IS_STATIC)
#define RF_PAGING_MEMBER(create_paging) .domain_alloc_paging = create_paging,
#else
#define RF_PAGING_MEMBER(create_paging)
#endif

#if defined(RF_DEFAULT_IS_STATIC) && defined(RF_HAS_BLOCKED_DOMAIN) && \
	defined(RF_HAS_DOMAIN_ALLOC_PAGING)
#define RF_DEFINE_ALLOC(default_ops, blocked_ops, create_paging)
#define RF_ALLOC_MEMBER
#elif defined(RF_HAS_DOMAIN_ALLOC)
static inline struct iommu_domain *rf_bare_domain(const struct iommu_domain_ops *ops)
{
	struct iommu_domain *domain = kzalloc(sizeof(*domain), GFP_KERNEL);

	if (domain)
		*domain = (struct iommu_domain) { .ops = ops, .pgsize_bitmap = PAGE_SIZE };
	return domain;
}

static inline void rf_domain_free(struct iommu_domain *domain)
{
	kfree(domain);
}

#define RF_DEFINE_ALLOC(default_ops, blocked_ops, create_paging) \
	static struct iommu_domain *rf_domain_alloc(unsigned int type) \
	{ \
		return type == IOMMU_DOMAIN_DMA ? rf_bare_domain(&(default_ops)) : \
		       type == IOMMU_DOMAIN_BLOCKED ? rf_bare_domain(&(blocked_ops)) : \
		       type == IOMMU_DOMAIN_UNMANAGED ? create_paging(NULL) : NULL; \
	}
#define RF_ALLOC_MEMBER .domain_alloc = rf_domain_alloc,
#else
#error "this kernel's iommu_ops lacks domain_alloc, and one of default_domain, blocked_domain and domain_alloc_paging"
#endif

#ifdef RF_HAS_OPS_PGSIZE_BITMAP
#define RF_PAGE_SIZES_MEMBER .pgsize_bitmap = PAGE_SIZE | SZ_2M | SZ_1G,
#else
#define RF_PAGE_SIZES_MEMBER
#endif

#define RF_DEFINE_DOMAINS(default_ops, blocked_ops, create_paging) \
	RF_DEFINE_DEFAULT(default_ops) \
	RF_DEFINE_BLOCKED(blocked_ops) \
	RF_DEFINE_ALLOC(default_ops, blocked_ops, create_paging)
#define RF_DOMAIN_MEMBERS(create_paging) \
	RF_DEFAULT_MEMBER RF_BLOCKED_MEMBER RF_PAGING_MEMBER(create_paging) RF_ALLOC_MEMBER \
	RF_PAGE_SIZES_MEMBER

#ifdef RF_HAS_BUS_IOMMU_OPS
/* The buses keep pointing at our operations, so the module has to stay. */
#define rf_iommu_registered() __module_get(THIS_MODULE)
#else
#define rf_iommu_registered() do { } while (0)
#endif

#ifndef RF_HAS_VIRTQUEUE_INFO
struct virtqueue_info {
	const char *name;
	vq_callback_t *callback;
};
#endif

#ifndef RF_HAS_FIND_VQS_BY_INFO
static inline int rf_find_queues(struct virtio_device *vdev, unsigned int count,
				 struct virtqueue **queues, struct virtqueue_info *infos)
{
	vq_callback_t **callbacks = kcalloc(count, sizeof(*callbacks), GFP_KERNEL);
	const char **names = kcalloc(count, sizeof(*names), GFP_KERNEL);
	int error = -ENOMEM;

	for (unsigned int i = 0; callbacks && names && i < count; i++) {
		callbacks[i] = infos[i].callback;
		names[i] = infos[i].name;
	}
	if (callbacks && names)
		error = virtio_find_vqs(vdev, count, queues, callbacks, names, NULL);
	kfree(callbacks);
	kfree(names);
	return error;
}
#else
#define rf_find_queues(vdev, count, queues, infos) virtio_find_vqs(vdev, count, queues, infos, NULL)
#endif

/* The first 64 that the device offers. Where there can be more, a transport may lack get_features. */
static inline u64 rf_offered_features(struct virtio_device *vdev)
{
#ifdef VIRTIO_DECLARE_FEATURES
	u64 features[ARRAY_SIZE(vdev->features_array)];

	virtio_get_features(vdev, features);
	return features[0];
#else
	return vdev->config->get_features(vdev);
#endif
}

#ifndef RF_HAS_HRTIMER_SETUP
#define hrtimer_setup(timer, expired, clock, mode) \
	do { hrtimer_init(timer, clock, mode); (timer)->function = (expired); } while (0)
#endif

#ifdef RF_HAS_NETDEV_LOCK_HEADER
#include <net/netdev_lock.h>
#endif

#ifndef RF_HAS_NETDEV_LOCK_OPS
#define netdev_lock_ops(netdev) do { } while (0)
#define netdev_unlock_ops(netdev) do { } while (0)
#endif

#endif
