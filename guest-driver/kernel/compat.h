/* SPDX-License-Identifier: GPL-2.0 */
/* Every difference between the kernels that the module builds on. docs/installing.md lists them. */
#ifndef RF_COMPAT_H
#define RF_COMPAT_H

#include <linux/dma-map-ops.h>
#include <linux/hrtimer.h>
#include <linux/iommu.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/version.h>
#include <linux/virtio_config.h>

#define RF_SINCE(major, minor) (LINUX_VERSION_CODE >= KERNEL_VERSION(major, minor, 0))

/* guard() came with 6.5, and went back to 6.1 alone. */
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 1, 79) || (RF_SINCE(6, 2) && !RF_SINCE(6, 5))
#error "the frontend needs Linux 6.1.79 or a later 6.1, or 6.5 or later"
#endif

#if !defined(CONFIG_ARCH_HAS_DMA_OPS) && !defined(CONFIG_DMA_OPS)
#error "this kernel ignores dma_map_ops (no CONFIG_ARCH_HAS_DMA_OPS); build the frontend into it"
#endif

/* The parameters that say what is to be mapped, its address, and the names of the operations. */
#if RF_SINCE(6, 19)
#define RF_BUFFER phys_addr_t phys
#define RF_BUFFER_ARGUMENTS phys
#define rf_buffer_phys() phys
#define rf_is_device_memory(attrs) ((attrs) & DMA_ATTR_MMIO)
#define rf_map_op map_phys
#define rf_unmap_op unmap_phys
#else
#define RF_BUFFER struct page *page, unsigned long offset
#define RF_BUFFER_ARGUMENTS page, offset
#define rf_buffer_phys() (page_to_phys(page) + offset)
#define rf_is_device_memory(attrs) false
#define rf_map_op map_page
#define rf_unmap_op unmap_page
#define RF_HAS_MAP_RESOURCE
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
#elif defined(CONFIG_DMA_NEED_SYNC)
	/* Other flags share its byte. */
	if (dev->dma_skip_sync != skips)
		dev->dma_skip_sync = skips;
#endif
}

#if !RF_SINCE(6, 10)
#define alloc_pages_op alloc_pages
#endif

#if RF_SINCE(6, 19)
#define RF_ATTACHMENT struct iommu_domain *domain, struct device *dev, struct iommu_domain *old
#else
#define RF_ATTACHMENT struct iommu_domain *domain, struct device *dev
#endif

/* How the core gets a default domain that leaves DMA to us, a blocked one, and those for VFIO. */
#if RF_SINCE(6, 7)
#define RF_DEFINE_DOMAINS(default_ops, blocked_ops, create_paging) \
	static struct iommu_domain rf_default_domain = { \
		.type = IOMMU_DOMAIN_PLATFORM, \
		.ops = &(default_ops), \
	}; \
	static struct iommu_domain rf_blocked_domain = { \
		.type = IOMMU_DOMAIN_BLOCKED, \
		.ops = &(blocked_ops), \
	};
#define RF_DOMAIN_MEMBERS(create_paging) \
	.default_domain = &rf_default_domain, .blocked_domain = &rf_blocked_domain, \
	.domain_alloc_paging = create_paging
#define RF_FREE_DOMAIN_MEMBER
#else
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

#define RF_DEFINE_DOMAINS(default_ops, blocked_ops, create_paging) \
	static struct iommu_domain *rf_domain_alloc(unsigned int type) \
	{ \
		return type == IOMMU_DOMAIN_DMA ? rf_bare_domain(&(default_ops)) : \
		       type == IOMMU_DOMAIN_BLOCKED ? rf_bare_domain(&(blocked_ops)) : \
		       type == IOMMU_DOMAIN_UNMANAGED ? create_paging(NULL) : NULL; \
	}
#define RF_DOMAIN_MEMBERS(create_paging) \
	.domain_alloc = rf_domain_alloc, .pgsize_bitmap = PAGE_SIZE | SZ_2M | SZ_1G
#define RF_FREE_DOMAIN_MEMBER .free = rf_domain_free,
#endif

#if RF_SINCE(6, 8)
#define rf_iommu_registered() do { } while (0)
#else
/* The buses keep pointing at our operations, so the module has to stay. */
#define rf_iommu_registered() __module_get(THIS_MODULE)
#endif

#if !RF_SINCE(6, 11)
struct virtqueue_info {
	const char *name;
	vq_callback_t *callback;
};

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

#if !RF_SINCE(6, 13)
#define hrtimer_setup(timer, expired, clock, mode) \
	do { hrtimer_init(timer, clock, mode); (timer)->function = (expired); } while (0)
#endif

#if RF_SINCE(6, 15)
#include <net/netdev_lock.h>
#else
#define netdev_lock_ops(netdev) do { } while (0)
#define netdev_unlock_ops(netdev) do { } while (0)
#endif

#endif
