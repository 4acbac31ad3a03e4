/* SPDX-License-Identifier: GPL-2.0 */
/* What only the files of this folder share. */
#ifndef RF_MAPPING_H
#define RF_MAPPING_H

#include "../../core/map.h"
#include "dma.h"

/* dma_ops.c */
void rf_log_failure(struct device *dev);
dma_addr_t rf_map_page(struct device *dev, RF_BUFFER, size_t size,
		       enum dma_data_direction direction, unsigned long attrs);
void rf_unmap_page(struct device *dev, dma_addr_t address, size_t size,
		   enum dma_data_direction direction, unsigned long attrs);

/* syncs.c */
void rf_wake_syncs(struct device *dev);

/* forgotten.c */
dma_addr_t rf_map_and_tag(struct device *dev, RF_BUFFER, size_t size,
			  enum dma_data_direction direction, unsigned long attrs);
void rf_unmap_tagged(struct device *dev, dma_addr_t address, size_t size,
		     enum dma_data_direction direction, unsigned long attrs);

/* dma_memory.c */
struct page *rf_alloc_pages(struct device *dev, size_t size, dma_addr_t *address,
			    enum dma_data_direction direction, gfp_t gfp);
void rf_free_pages(struct device *dev, size_t size, struct page *page, dma_addr_t address,
		   enum dma_data_direction direction);
void *rf_alloc(struct device *dev, size_t size, dma_addr_t *address, gfp_t gfp,
	       unsigned long attrs);
void rf_free(struct device *dev, size_t size, void *memory, dma_addr_t address,
	     unsigned long attrs);
int rf_mmap(struct device *dev, struct vm_area_struct *vma, void *memory, dma_addr_t address,
	    size_t size, unsigned long attrs);
int rf_get_sgtable(struct device *dev, struct sg_table *table, void *memory, dma_addr_t address,
		   size_t size, unsigned long attrs);

static inline struct rf_device *device_of(struct device *dev)
{
	/* This is rf_device_of() without its test: a device that has our operations has an IOMMU. */
	return dev->iommu->priv;
}

static inline struct rf_domain *domain_of(struct device *dev)
{
	return &device_of(dev)->group->domain;
}

static inline u32 traits_for(struct device *dev, unsigned long attrs)
{
	return device_of(dev)->traits | (attrs & DMA_ATTR_SKIP_CPU_SYNC ? RF_SKIPS_SYNC : 0);
}

static inline u64 mask_of(struct device *dev)
{
	return min_not_zero(dma_get_mask(dev), dev->bus_dma_limit);
}

static inline u32 access_for(enum dma_data_direction direction)
{
	return direction == DMA_BIDIRECTIONAL ? RF_BOTH_WAYS : direction;
}

static_assert(DMA_TO_DEVICE == VIRTIO_IOMMU_MAP_F_READ && DMA_FROM_DEVICE == VIRTIO_IOMMU_MAP_F_WRITE);

/* Ask within the map's section of RCU. */
static inline bool rf_must_wake_syncs(struct device *dev, u32 access)
{
	return unlikely(READ_ONCE(device_of(dev)->syncs_may_rest)) && access & VIRTIO_IOMMU_MAP_F_WRITE;
}

static inline struct rf_map_request request_for(struct device *dev, struct rf_segment *segments,
						unsigned int count,
						enum dma_data_direction direction,
						unsigned long attrs)
{
	return (struct rf_map_request) {
		.segments = segments,
		.count = count,
		.access = access_for(direction),
		.dma_mask = mask_of(dev),
		.align_mask = dma_get_min_align_mask(dev),
		.traits = traits_for(dev, attrs),
		.never_syncs = attrs & DMA_ATTR_REQUIRE_COHERENT,
	};
}

static inline int map(struct device *dev, const struct rf_map_request *request)
{
	int error;

	rcu_read_lock();
	if (rf_must_wake_syncs(dev, request->access))
		rf_wake_syncs(dev);
	error = rf_map(domain_of(dev), request);
	rcu_read_unlock();
	if (unlikely(error))
		rf_log_failure(dev);
	return error;
}

#endif
