// SPDX-License-Identifier: GPL-2.0
/* Memory that the DMA API allocates for a protected device. */
#include <linux/scatterlist.h>

#include "mapping.h"

/* 0 if it fails. */
static dma_addr_t map_coherent(struct device *dev, u64 phys, size_t size,
			       enum dma_data_direction direction, bool is_scattered)
{
	struct rf_segment segment = { .phys = phys, .size = size };
	struct rf_map_request request = request_for(dev, &segment, 1, direction, 0);

	request.dma_mask = min_not_zero(dev->coherent_dma_mask, dev->bus_dma_limit);
	request.coherent = true;
	request.is_scattered = is_scattered;
	return map(dev, &request) ? 0 : segment.address;
}

/* False if the host failed, and the device may still reach the memory. */
static bool unmap_coherent(struct device *dev, u64 address, size_t size)
{
	struct rf_txn txn = { .domain = domain_of(dev) };

	rcu_read_lock();
	rf_unmap(&txn, address, size, false);
	rf_txn_end(&txn);
	rcu_read_unlock();
	return !txn.error;
}

static struct page *map_new_pages(struct device *dev, struct page *page, size_t size,
				  dma_addr_t *address, enum dma_data_direction direction)
{
	*address = map_coherent(dev, page_to_phys(page), size, direction, false);
	if (*address)
		return page;
	__free_pages(page, get_order(size));
	return NULL;
}

struct page *rf_alloc_pages(struct device *dev, size_t size, dma_addr_t *address,
			    enum dma_data_direction direction, gfp_t gfp)
{
	struct page *page = alloc_pages_node(dev_to_node(dev), gfp | __GFP_ZERO, get_order(size));

	return page ? map_new_pages(dev, page, size, address, direction) : NULL;
}

void rf_free_pages(struct device *dev, size_t size, struct page *page, dma_addr_t address,
		   enum dma_data_direction direction)
{
	/* Pages that the device may still reach are not given to anyone else. */
	if (unmap_coherent(dev, address, size))
		__free_pages(page, get_order(size));
}

/* Allocates more than the page allocator has in one piece. The device still sees one piece. */
static void *alloc_scattered(struct device *dev, size_t size, dma_addr_t *address, gfp_t gfp)
{
	void *memory = __vmalloc(size, gfp | __GFP_ZERO);

	*address = memory ? map_coherent(dev, (uintptr_t)memory, size, DMA_BIDIRECTIONAL, true) : 0;
	if (*address)
		return memory;
	vfree(memory);
	return NULL;
}

void *rf_alloc(struct device *dev, size_t size, dma_addr_t *address, gfp_t gfp, unsigned long attrs)
{
	bool may_scatter = gfpflags_allow_blocking(gfp) && !(attrs & DMA_ATTR_FORCE_CONTIGUOUS);
	struct page *page;

	gfp |= attrs & DMA_ATTR_NO_WARN ? __GFP_NOWARN : 0;
	page = alloc_pages_node(dev_to_node(dev), gfp | __GFP_ZERO | (may_scatter ? __GFP_NOWARN : 0),
				get_order(size));
	if (!page)
		return may_scatter ? alloc_scattered(dev, size, address, gfp) : NULL;
	return map_new_pages(dev, page, size, address, DMA_BIDIRECTIONAL) ? page_address(page) : NULL;
}

void rf_free(struct device *dev, size_t size, void *memory, dma_addr_t address, unsigned long attrs)
{
	if (!is_vmalloc_addr(memory))
		rf_free_pages(dev, size, virt_to_page(memory), address, DMA_BIDIRECTIONAL);
	else if (unmap_coherent(dev, address, size))
		vfree(memory);
}

static struct page *page_at(void *memory, unsigned long index)
{
	memory += index * PAGE_SIZE;
	return is_vmalloc_addr(memory) ? vmalloc_to_page(memory) : virt_to_page(memory);
}

int rf_mmap(struct device *dev, struct vm_area_struct *vma, void *memory, dma_addr_t address,
	    size_t size, unsigned long attrs)
{
	unsigned long pages = PFN_UP(size);
	int error = 0;

	if (vma->vm_pgoff >= pages || vma_pages(vma) > pages - vma->vm_pgoff)
		return -ENXIO;
	if (!is_vmalloc_addr(memory))
		return remap_pfn_range(vma, vma->vm_start, page_to_pfn(page_at(memory, vma->vm_pgoff)),
				       vma->vm_end - vma->vm_start, vma->vm_page_prot);
	for (unsigned long i = 0; i < vma_pages(vma) && !error; i++)
		error = vm_insert_page(vma, vma->vm_start + i * PAGE_SIZE,
				       page_at(memory, vma->vm_pgoff + i));
	return error;
}

int rf_get_sgtable(struct device *dev, struct sg_table *table, void *memory, dma_addr_t address,
		   size_t size, unsigned long attrs)
{
	unsigned int count = is_vmalloc_addr(memory) ? PFN_UP(size) : 1, i;
	int error = sg_alloc_table(table, count, GFP_KERNEL);
	struct scatterlist *sg;

	if (error)
		return error;
	for_each_sgtable_sg(table, sg, i)
		sg_set_page(sg, page_at(memory, i), PAGE_ALIGN(size) / count, 0);
	return 0;
}
