// SPDX-License-Identifier: GPL-2.0
/* What other drivers do with the DMA API, where a test cannot put that together from single calls. */
#include <linux/if_ether.h>
#include <linux/iommu.h>
#include <linux/mman.h>
#include <linux/module.h>
#include <net/page_pool/helpers.h>

#ifdef HAS_HMM_DMA
#include <linux/hmm-dma.h>
#include <linux/hmm.h>
#include <linux/pci-p2pdma.h>
#endif

#include "edu.h"

static bool dma_in_probe;
module_param(dma_in_probe, bool, 0644);
MODULE_PARM_DESC(dma_in_probe, "Fail the probe unless the device answers by DMA, as mlx5 and bnxt do");

int edu_imitate_probe(struct edu *edu)
{
	dma_addr_t address;
	u64 *mailbox;
	int error;

	if (!dma_in_probe)
		return 0;
	mailbox = dma_alloc_coherent(edu->dev, PAGE_SIZE, &address, GFP_KERNEL);
	if (!mailbox)
		return -ENOMEM;
	*mailbox = 1;
	error = edu_zero(edu, address) ?: READ_ONCE(*mailbox) ? -ETIMEDOUT : 0;
	dma_free_coherent(edu->dev, PAGE_SIZE, mailbox, address);
	return error;
}

#ifdef CONFIG_PAGE_POOL
/* syncs: whether the pool syncs its pages for the device. */
COMMAND(pool_create)
{
	struct page_pool_params parameters = {
		.flags = PP_FLAG_DMA_MAP | (arg[0] ? PP_FLAG_DMA_SYNC_DEV : 0),
		.pool_size = 64,
		.nid = NUMA_NO_NODE,
		.dev = edu->dev,
		.dma_dir = DMA_FROM_DEVICE,
		.max_len = PAGE_SIZE,
	};

	edu->pool = page_pool_create(&parameters);
	return PTR_ERR_OR_ZERO(edu->pool);
}

/* The physical address of a page for the ring. */
COMMAND(pool_get)
{
	edu->pooled = page_pool_alloc_pages(edu->pool, GFP_KERNEL);
	return edu->pooled ? page_to_phys(edu->pooled) : -ENOMEM;
}

COMMAND(pool_address)
{
	return page_pool_get_dma_addr(edu->pooled);
}

/* The page is the next to be given out. */
COMMAND(pool_recycle)
{
	local_bh_disable();
	page_pool_recycle_direct(edu->pool, edu->pooled);
	local_bh_enable();
	return 0;
}

COMMAND(pool_destroy)
{
	page_pool_destroy(edu->pool);
	return 0;
}
#endif

/* The rings' pages have to be a multiple of it for `turn_rings`. */
#define REFILL_BATCH 256

static bool post_page(struct edu *edu, unsigned long index)
{
	struct page *page = alloc_page(GFP_KERNEL);
	dma_addr_t address;

	if (!page)
		return false;
	address = dma_map_page_attrs(edu->dev, page, 0, PAGE_SIZE, edu->ring_direction,
				     edu->ring_attrs);
	if (dma_mapping_error(edu->dev, address)) {
		__free_page(page);
		return false;
	}
	edu->pages[index] = page;
	edu->addresses[index] = address;
	return true;
}

/* pages: makes room for rings of so many. */
COMMAND(make_rings)
{
	kvfree(edu->pages);
	kvfree(edu->addresses);
	edu->nr_pages = 0;
	edu->next_page = 0;
	edu->pages = kvcalloc(arg[0], sizeof(*edu->pages), GFP_KERNEL);
	edu->addresses = kvcalloc(arg[0], sizeof(*edu->addresses), GFP_KERNEL);
	return edu->pages && edu->addresses ? 0 : -ENOMEM;
}

/* pages, direction, ways: maps new ones until the rings have so many or one fails. Says how many they have. */
COMMAND(fill_rings)
{
	edu->ring_direction = arg[1];
	edu->ring_attrs = edu_attrs_of(arg[2]);
	while (edu->nr_pages < arg[0] && post_page(edu, edu->nr_pages)) {
		edu->nr_pages++;
		cond_resched();
	}
	return edu->nr_pages;
}

/*
 * packets, whether it unmaps: receives full-sized packets as a driver that does not recycle its
 * pages, and refills the rings in batches. ENA unmaps each page, and ixgbevf forgets to.
 */
COMMAND(turn_rings)
{
	for (u64 done = 0; done < arg[0]; done += REFILL_BATCH) {
		unsigned long first = edu->next_page;

		for (unsigned long i = first; i < first + REFILL_BATCH; i++) {
			dma_sync_single_for_cpu(edu->dev, edu->addresses[i], ETH_FRAME_LEN, DMA_FROM_DEVICE);
			if (arg[1])
				dma_unmap_page_attrs(edu->dev, edu->addresses[i], PAGE_SIZE,
						     edu->ring_direction, DMA_ATTR_SKIP_CPU_SYNC);
			__free_page(edu->pages[i]);
		}
		for (unsigned long i = first; i < first + REFILL_BATCH; i++)
			if (!post_page(edu, i))
				return -ENOMEM;
		edu->next_page = (first + REFILL_BATCH) % edu->nr_pages;
		cond_resched();
	}
	return 0;
}

/* index */
COMMAND(ring_address)
{
	return edu->addresses[arg[0]];
}

/* pages: unmaps and frees up to so many, and says how many are left. */
COMMAND(empty_rings)
{
	for (u64 i = 0; i < arg[0] && edu->nr_pages; i++) {
		dma_unmap_page_attrs(edu->dev, edu->addresses[--edu->nr_pages], PAGE_SIZE,
				     edu->ring_direction, DMA_ATTR_SKIP_CPU_SYNC);
		__free_page(edu->pages[edu->nr_pages]);
		cond_resched();
	}
	return edu->nr_pages;
}

/* bytes: pins new memory of the calling process, for good. */
COMMAND(pin_region)
{
	unsigned long address = vm_mmap(NULL, 0, arg[0], PROT_READ | PROT_WRITE,
					MAP_PRIVATE | MAP_ANONYMOUS, 0);

	edu->nr_pages = arg[0] / PAGE_SIZE;
	edu->pages = kvcalloc(edu->nr_pages, sizeof(*edu->pages), GFP_KERNEL);
	if (IS_ERR_VALUE(address) || !edu->pages ||
	    pin_user_pages_fast(address, edu->nr_pages, FOLL_WRITE | FOLL_LONGTERM, edu->pages) !=
	    edu->nr_pages)
		return -ENOMEM;
	/* Or the caller's next fork would copy it all. */
	return vm_munmap(address, arg[0]);
}

/* index: of a page of the rings, or of the region. */
COMMAND(page_phys)
{
	return page_to_phys(edu->pages[arg[0]]);
}

/* pages, longest entry: maps the start of the region as the list, and says how long that is. */
COMMAND(register)
{
	int error = sg_alloc_table_from_pages_segment(&edu->list, edu->pages, arg[0], 0,
						      arg[0] * PAGE_SIZE, arg[1], GFP_KERNEL);

	if (error)
		return error;
	dma_set_max_seg_size(edu->dev, arg[1]);
	error = dma_map_sgtable(edu->dev, &edu->list, DMA_BIDIRECTIONAL, 0);
	if (error)
		sg_free_table(&edu->list);
	return error ?: (s64)edu->list.nents;
}

COMMAND(deregister)
{
	dma_unmap_sgtable(edu->dev, &edu->list, DMA_BIDIRECTIONAL, 0);
	sg_free_table(&edu->list);
	return 0;
}

/* Maps the device's own registers, as for a transfer between peers. */
COMMAND(map_resource)
{
	dma_addr_t address = dma_map_resource(edu->dev, pci_resource_start(edu->pdev, 0), PAGE_SIZE,
					      DMA_BIDIRECTIONAL, 0);

	return dma_mapping_error(edu->dev, address) ? -EIO : address;
}

COMMAND(best_size)
{
	return dma_opt_mapping_size(edu->dev);
}

COMMAND(largest_size)
{
	return dma_max_mapping_size(edu->dev);
}

COMMAND(is_limited)
{
	return dma_addressing_limited(edu->dev);
}

/* address */
COMMAND(needs_sync)
{
	return dma_need_sync(edu->dev, arg[0]);
}

/* address: as amdgpu's debugfs does it. */
COMMAND(translate)
{
	return iommu_iova_to_phys(iommu_get_domain_for_dev(edu->dev), arg[0]);
}

/* phys: maps a page as RDMA's on-demand paging does in this kernel. */
COMMAND(page_in)
{
	dma_addr_t address;
#ifdef HAS_HMM_DMA
	struct pci_p2pdma_map_state peers = {};
	struct hmm_dma_map map = {};
	int error = hmm_dma_map_alloc(edu->dev, &map, 1, PAGE_SIZE);

	if (error)
		return error;
	map.pfn_list[0] = PHYS_PFN(arg[0]) | HMM_PFN_VALID | HMM_PFN_WRITE;
	address = hmm_dma_map_pfn(edu->dev, &map, 0, &peers);
	hmm_dma_map_free(edu->dev, &map);
#else
	address = dma_map_page(edu->dev, pfn_to_page(PHYS_PFN(arg[0])), 0, PAGE_SIZE,
			       DMA_BIDIRECTIONAL);
#endif
	return dma_mapping_error(edu->dev, address) ? -ENOMEM : address;
}

const struct edu_command edu_imitations[] = {
#ifdef CONFIG_PAGE_POOL
	ENTRY(pool_create), ENTRY(pool_get), ENTRY(pool_address), ENTRY(pool_recycle),
	ENTRY(pool_destroy),
#endif
	ENTRY(make_rings), ENTRY(fill_rings), ENTRY(turn_rings), ENTRY(ring_address),
	ENTRY(empty_rings), ENTRY(pin_region), ENTRY(page_phys),
	ENTRY(register), ENTRY(deregister), ENTRY(map_resource), ENTRY(best_size), ENTRY(largest_size),
	ENTRY(is_limited), ENTRY(needs_sync), ENTRY(translate), ENTRY(page_in), {}
};
