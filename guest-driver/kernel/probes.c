// SPDX-License-Identifier: GPL-2.0
/*
 * What the build asks of the kernel's headers. This file is no part of the module: Kbuild compiles
 * it once for each PROBE_X below, and defines RF_HAS_X for compat.h if that succeeds.
 *
 * Warnings are off, so a missing feature has to cause an error. That is why a probe names a
 * function instead of calling it. Every header is included here at the top, where the control
 * sees it, so that a broken one fails the build instead of hiding a feature.
 */
#include <linux/device.h>
#include <linux/dma-map-ops.h>
#include <linux/hrtimer.h>
#include <linux/iommu.h>
#include <linux/mutex.h>
#include <linux/virtio_config.h>

/* These are slow to compile, so only the control and their own probe get them. */
#if defined(CONTROL) || defined(PROBE_NETDEV_LOCK_OPS)
#include <linux/netdevice.h>
#if __has_include("net/netdev_lock.h")
#include <net/netdev_lock.h>
#endif
#endif

#if defined(CONTROL) || defined(PROBE_SOCKET_HOOK)
#include <linux/ftrace.h>
#include <net/sock.h>
#endif

#if __has_include("linux/balloon.h")
#include <linux/balloon.h>
#else
#include <linux/balloon_compaction.h>
#endif

void probe(struct device *dev, struct dma_map_ops *dma_ops, struct iommu_ops *iommu_ops,
	   struct iommu_domain *domain, struct balloon_dev_info *balloon)
{
#ifdef PROBE_MUTEX_GUARD
	guard(mutex)(&dev->mutex);
#endif

	/* The DMA API. */
#ifdef PROBE_MAP_PHYS
	(void)dma_ops->map_phys;
#endif
#ifdef PROBE_MAP_RESOURCE
	(void)dma_ops->map_resource;
#endif
#ifdef PROBE_ALLOC_PAGES_OP
	(void)dma_ops->alloc_pages_op;
#endif
#ifdef PROBE_SKIP_SYNC_FLAG
	(void)dev_assign_dma_skip_sync;
#endif
#ifdef PROBE_SKIP_SYNC_MEMBER
	(void)dev->dma_skip_sync;
#endif

	/* The IOMMU core. */
#ifdef PROBE_BUS_SET_IOMMU
	(void)bus_set_iommu;
#endif
#ifdef PROBE_BUS_IOMMU_OPS
	(void)dev->bus->iommu_ops;
#endif
#ifdef PROBE_DEFAULT_DOMAIN
	(void)iommu_ops->default_domain;
#endif
#ifdef PROBE_BLOCKED_DOMAIN
	(void)iommu_ops->blocked_domain;
#endif
#ifdef PROBE_DOMAIN_ALLOC_PAGING
	(void)iommu_ops->domain_alloc_paging;
#endif
#ifdef PROBE_DOMAIN_ALLOC
	(void)iommu_ops->domain_alloc;
#endif
#ifdef PROBE_OPS_PGSIZE_BITMAP
	(void)iommu_ops->pgsize_bitmap;
#endif
#ifdef PROBE_ATTACH_OLD_DOMAIN
	domain->ops->attach_dev(domain, dev, domain);
#endif

	/* The balloon. */
#ifdef PROBE_BALLOON_HEADER
#if !__has_include("linux/balloon.h")
#error "there is no such header"
#endif
#endif
#ifdef PROBE_BALLOON_LOCK
	(void)balloon->pages_lock;
#endif
#ifdef PROBE_BALLOON_INODE
	(void)balloon->inode;
#endif
#ifdef PROBE_BALLOON_FINALIZE
	(void)balloon_page_finalize;
#endif

	/* Virtio, timers and NICs. */
#ifdef PROBE_VIRTQUEUE_INFO
	(void)sizeof(struct virtqueue_info);
#endif
#ifdef PROBE_FIND_VQS_BY_INFO
	virtio_find_vqs(NULL, 0, NULL, NULL, NULL);
#endif
#ifdef PROBE_HRTIMER_SETUP
	(void)hrtimer_setup;
#endif
#ifdef PROBE_NETDEV_LOCK_HEADER
#if !__has_include("net/netdev_lock.h")
#error "there is no such header"
#endif
#endif
#ifdef PROBE_NETDEV_LOCK_OPS
	(void)netdev_lock_ops;
#endif
#ifdef PROBE_SOCKET_HOOK
#if !defined(CONFIG_DYNAMIC_FTRACE_WITH_ARGS) || !defined(CONFIG_INET)
#error "there is nothing to hook, or no way to"
#endif
	(void)offsetof(struct sock, sk_use_task_frag);
#endif
}
