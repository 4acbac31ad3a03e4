// SPDX-License-Identifier: GPL-2.0
/*
 * ixgbevf does not unmap a receive page that it cannot recycle, so its copies or mappings would pile
 * up without end. Each of its pages is tagged with its address. The page allocator wipes the tag,
 * which shows that the driver has let the page go.
 */
#include <linux/memory_hotplug.h>

#include "mapping.h"

/* A search comes when the pages have grown by a quarter and this many, so it costs a map little. */
#define SEARCH_SLACK 64

static void unmap_entry(struct device *dev, unsigned long io_page, void *entry)
{
	rf_unmap_page(dev, PFN_PHYS(io_page), PAGE_SIZE << offset_in_page(xa_to_value(entry)),
		      DMA_FROM_DEVICE, DMA_ATTR_SKIP_CPU_SYNC);
}

/* Two devices can have the same address for a page. */
static unsigned long tag_of(struct device *dev, unsigned long io_page)
{
	return PFN_PHYS(io_page) ^ (unsigned long)dev;
}

static bool is_let_go(struct device *dev, unsigned long io_page, void *entry)
{
	struct page *page = pfn_to_online_page(PHYS_PFN(xa_to_value(entry)));

	return !page || !page_ref_count(page) || READ_ONCE(page->private) != tag_of(dev, io_page);
}

/* NULL if there is no such entry, or if `only_if_let_go` and the driver still has its page. */
static void *take_entry(struct device *dev, unsigned long io_page, bool only_if_let_go)
{
	struct rf_forgotten *forgotten = &device_of(dev)->forgotten;
	unsigned long flags;
	void *entry;

	xa_lock_irqsave(&forgotten->pages, flags);
	entry = xa_load(&forgotten->pages, io_page);
	if (entry && (!only_if_let_go || is_let_go(dev, io_page, entry))) {
		__xa_erase(&forgotten->pages, io_page);
		forgotten->count--;
	} else {
		entry = NULL;
	}
	xa_unlock_irqrestore(&forgotten->pages, flags);
	return entry;
}

static void search(struct device *dev, bool only_if_let_go)
{
	struct rf_forgotten *forgotten = &device_of(dev)->forgotten;
	unsigned long io_page, flags;
	void *entry;

	xa_for_each(&forgotten->pages, io_page, entry) {
		/* The first look needs no lock, and spares most pages the second. */
		if (only_if_let_go && !is_let_go(dev, io_page, entry))
			continue;
		entry = take_entry(dev, io_page, only_if_let_go);
		if (entry)
			unmap_entry(dev, io_page, entry);
	}
	xa_lock_irqsave(&forgotten->pages, flags);
	forgotten->next_search = forgotten->count + forgotten->count / 4 + SEARCH_SLACK;
	xa_unlock_irqrestore(&forgotten->pages, flags);
}

/* False if memory is short. */
static bool add_entry(struct device *dev, dma_addr_t address, u64 phys, size_t size)
{
	struct rf_forgotten *forgotten = &device_of(dev)->forgotten;
	unsigned long flags;
	bool is_due;
	void *old;

	set_page_private(pfn_to_page(PHYS_PFN(phys)), tag_of(dev, PHYS_PFN(address)));
	xa_lock_irqsave(&forgotten->pages, flags);
	old = __xa_store(&forgotten->pages, PHYS_PFN(address), xa_mk_value(phys + get_order(size)),
			 GFP_ATOMIC | __GFP_NOWARN);
	is_due = !old && ++forgotten->count >= forgotten->next_search;
	if (is_due)
		forgotten->next_search = ULONG_MAX;
	xa_unlock_irqrestore(&forgotten->pages, flags);

	/* Where addresses follow from physical ones, a page that comes back has its old one. */
	if (xa_is_value(old))
		unmap_entry(dev, PHYS_PFN(address), old);
	if (is_due)
		search(dev, true);
	return !xa_is_err(old);
}

dma_addr_t rf_map_and_tag(struct device *dev, RF_BUFFER, size_t size,
			  enum dma_data_direction direction, unsigned long attrs)
{
	dma_addr_t address = rf_map_page(dev, RF_BUFFER_ARGUMENTS, size, direction, attrs);
	u64 start = rf_buffer_phys();

	if (address == DMA_MAPPING_ERROR || direction != DMA_FROM_DEVICE ||
	    !(attrs & DMA_ATTR_SKIP_CPU_SYNC) || offset_in_page(start | address) ||
	    size != PAGE_SIZE << get_order(size) || !rf_is_fresh(start) ||
	    add_entry(dev, address, start, size))
		return address;
	rf_unmap_page(dev, address, size, direction, attrs);
	return DMA_MAPPING_ERROR;
}

void rf_unmap_tagged(struct device *dev, dma_addr_t address, size_t size,
		     enum dma_data_direction direction, unsigned long attrs)
{
	if (direction == DMA_FROM_DEVICE)
		take_entry(dev, PHYS_PFN(address), false);
	rf_unmap_page(dev, address, size, direction, attrs);
}

void rf_forgotten_init(struct rf_forgotten *forgotten)
{
	xa_init_flags(&forgotten->pages, XA_FLAGS_LOCK_IRQ);
}

void rf_forgotten_sweep(struct rf_group *group)
{
	for (unsigned int i = 0; i < group->nr_devices; i++)
		search(&group->devices[i]->dev, true);
}

void rf_forgotten_release(struct device *dev)
{
	search(dev, false);
}
