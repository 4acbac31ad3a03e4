// SPDX-License-Identifier: GPL-2.0
/* The DMA API of a protected device, in terms of rf_map() and rf_unmap(). */
#include <linux/scatterlist.h>

#include "../core/map.h"
#include "frontend.h"

#define SEGMENTS_ON_STACK 16
/* 16 MiB. Below that the arena has too few addresses to be of use. */
#define MIN_DMA_MASK DMA_BIT_MASK(24)

static struct rf_domain *domain_of(struct device *dev)
{
	return &rf_group_of(dev)->domain;
}

static struct rf_map_request request_for(struct device *dev, struct rf_segment *segments,
					 unsigned int count, enum dma_data_direction direction,
					 unsigned long attrs)
{
	return (struct rf_map_request) {
		.segments = segments,
		.count = count,
		.access = (direction != DMA_FROM_DEVICE ? VIRTIO_IOMMU_MAP_F_READ : 0) |
			  (direction != DMA_TO_DEVICE ? VIRTIO_IOMMU_MAP_F_WRITE : 0),
		.dma_mask = min_not_zero(dma_get_mask(dev), dev->bus_dma_limit),
		.align_mask = dma_get_min_align_mask(dev),
		.skip_sync = attrs & DMA_ATTR_SKIP_CPU_SYNC,
		.never_syncs = attrs & DMA_ATTR_REQUIRE_COHERENT,
		.for_storage = to_pci_dev(dev)->class >> 16 == PCI_BASE_CLASS_STORAGE,
	};
}

static int map(struct device *dev, const struct rf_map_request *request)
{
	int error;

	rcu_read_lock();
	error = rf_map(domain_of(dev), request);
	rcu_read_unlock();
	return error;
}

/* Returns the host's error, if it has one. */
static __always_inline int unmap(struct device *dev, u64 address, u64 size, unsigned long attrs)
{
	struct rf_txn txn = { .domain = domain_of(dev) };

	rcu_read_lock();
	rf_unmap(&txn, address, size, attrs & DMA_ATTR_SKIP_CPU_SYNC);
	rf_txn_end(&txn);
	rcu_read_unlock();
	return txn.error;
}

static __always_inline void sync(struct device *dev, u64 address, u64 size, bool for_cpu)
{
	struct rf_domain *domain = domain_of(dev);

	if (!READ_ONCE(domain->needs_sync))
		return;
	rcu_read_lock();
	if (for_cpu)
		rf_sync_for_cpu(domain, address, size);
	else
		rf_sync_for_device(domain, address, size);
	rcu_read_unlock();
}

static dma_addr_t rf_map_page(struct device *dev, RF_BUFFER, size_t size,
			      enum dma_data_direction direction, unsigned long attrs)
{
	struct rf_segment segment = { .phys = rf_buffer_phys(), .size = size };
	struct rf_map_request request = request_for(dev, &segment, 1, direction, attrs);

	if (rf_is_device_memory(attrs))
		return DMA_MAPPING_ERROR;
	return map(dev, &request) ? DMA_MAPPING_ERROR : segment.address;
}

static void rf_unmap_page(struct device *dev, dma_addr_t address, size_t size,
			  enum dma_data_direction direction, unsigned long attrs)
{
	/* e1000e and igbvf unmap a receive buffer even if its map failed. */
	if (address != DMA_MAPPING_ERROR)
		unmap(dev, address, size, attrs);
}

static int rf_map_sg(struct device *dev, struct scatterlist *list, int count,
		     enum dma_data_direction direction, unsigned long attrs)
{
	struct rf_segment on_stack[SEGMENTS_ON_STACK], *segments = on_stack;
	struct rf_map_request request;
	struct scatterlist *sg;
	int i, error;

	if (count > SEGMENTS_ON_STACK) {
		segments = kmalloc_array(count, sizeof(*segments), GFP_ATOMIC | __GFP_NOWARN);
		if (!segments)
			return -ENOMEM;
	}
	for_each_sg(list, sg, count, i)
		segments[i] = (struct rf_segment) { .phys = sg_phys(sg), .size = sg->length };

	request = request_for(dev, segments, count, direction, attrs);
	request.is_list = true;
	error = map(dev, &request);
	if (!error) {
		for_each_sg(list, sg, count, i) {
			sg_dma_address(sg) = segments[i].address;
			sg_dma_len(sg) = sg->length;
		}
	}
	if (segments != on_stack)
		kfree(segments);
	return error ?: count;
}

static void rf_unmap_sg(struct device *dev, struct scatterlist *list, int count,
			enum dma_data_direction direction, unsigned long attrs)
{
	struct rf_txn txn = { .domain = domain_of(dev) };
	struct scatterlist *sg;
	int i;

	rcu_read_lock();
	for_each_sg(list, sg, count, i)
		rf_unmap(&txn, sg_dma_address(sg), sg_dma_len(sg), attrs & DMA_ATTR_SKIP_CPU_SYNC);
	rf_txn_end(&txn);
	rcu_read_unlock();
}

static struct page *rf_alloc_pages(struct device *dev, size_t size, dma_addr_t *address,
				   enum dma_data_direction direction, gfp_t gfp)
{
	struct page *page = alloc_pages_node(dev_to_node(dev), gfp | __GFP_ZERO, get_order(size));
	struct rf_segment segment = { .size = size };
	struct rf_map_request request = request_for(dev, &segment, 1, direction, 0);

	if (!page)
		return NULL;
	segment.phys = page_to_phys(page);
	request.dma_mask = min_not_zero(dev->coherent_dma_mask, dev->bus_dma_limit);
	request.coherent = true;
	if (map(dev, &request)) {
		__free_pages(page, get_order(size));
		return NULL;
	}
	*address = segment.address;
	return page;
}

static void rf_free_pages(struct device *dev, size_t size, struct page *page, dma_addr_t address,
			  enum dma_data_direction direction)
{
	/* Pages that the device may still reach are not given to anyone else. */
	if (!unmap(dev, address, size, 0))
		__free_pages(page, get_order(size));
}

static void *rf_alloc(struct device *dev, size_t size, dma_addr_t *address, gfp_t gfp,
		      unsigned long attrs)
{
	struct page *page = rf_alloc_pages(dev, size, address, DMA_BIDIRECTIONAL,
					   attrs & DMA_ATTR_NO_WARN ? gfp | __GFP_NOWARN : gfp);

	return page ? page_address(page) : NULL;
}

static void rf_free(struct device *dev, size_t size, void *memory, dma_addr_t address,
		    unsigned long attrs)
{
	rf_free_pages(dev, size, virt_to_page(memory), address, DMA_BIDIRECTIONAL);
}

static int rf_mmap(struct device *dev, struct vm_area_struct *vma, void *memory,
		   dma_addr_t address, size_t size, unsigned long attrs)
{
	unsigned long pages = PFN_UP(size);

	if (vma->vm_pgoff >= pages || vma_pages(vma) > pages - vma->vm_pgoff)
		return -ENXIO;
	return remap_pfn_range(vma, vma->vm_start, PHYS_PFN(virt_to_phys(memory)) + vma->vm_pgoff,
			       vma->vm_end - vma->vm_start, vma->vm_page_prot);
}

static int rf_get_sgtable(struct device *dev, struct sg_table *table, void *memory,
			  dma_addr_t address, size_t size, unsigned long attrs)
{
	int error = sg_alloc_table(table, 1, GFP_KERNEL);

	if (!error)
		sg_set_page(table->sgl, virt_to_page(memory), PAGE_ALIGN(size), 0);
	return error;
}

static void rf_sync_single_for_cpu(struct device *dev, dma_addr_t address, size_t size,
				   enum dma_data_direction direction)
{
	sync(dev, address, size, true);
}

static void rf_sync_single_for_device(struct device *dev, dma_addr_t address, size_t size,
				      enum dma_data_direction direction)
{
	sync(dev, address, size, false);
}

static void rf_sync_sg_for_cpu(struct device *dev, struct scatterlist *list, int count,
			       enum dma_data_direction direction)
{
	struct scatterlist *sg;
	int i;

	for_each_sg(list, sg, count, i)
		sync(dev, sg_dma_address(sg), sg_dma_len(sg), true);
}

static void rf_sync_sg_for_device(struct device *dev, struct scatterlist *list, int count,
				  enum dma_data_direction direction)
{
	struct scatterlist *sg;
	int i;

	for_each_sg(list, sg, count, i)
		sync(dev, sg_dma_address(sg), sg_dma_len(sg), false);
}

static int rf_dma_supported(struct device *dev, u64 mask)
{
	return mask >= MIN_DMA_MASK;
}

/* Any mask works, but identity addresses need the host's whole width. */
static u64 rf_get_required_mask(struct device *dev)
{
	return DMA_BIT_MASK(fls64(domain_of(dev)->space.geometry.last) + PAGE_SHIFT);
}

const struct dma_map_ops rf_dma_ops = {
	.rf_map_op = rf_map_page,
	.rf_unmap_op = rf_unmap_page,
	.map_sg = rf_map_sg,
	.unmap_sg = rf_unmap_sg,
	.alloc = rf_alloc,
	.free = rf_free,
	.alloc_pages_op = rf_alloc_pages,
	.free_pages = rf_free_pages,
	.mmap = rf_mmap,
	.get_sgtable = rf_get_sgtable,
	.sync_single_for_cpu = rf_sync_single_for_cpu,
	.sync_single_for_device = rf_sync_single_for_device,
	.sync_sg_for_cpu = rf_sync_sg_for_cpu,
	.sync_sg_for_device = rf_sync_sg_for_device,
	.dma_supported = rf_dma_supported,
	.get_required_mask = rf_get_required_mask,
};
