/* SPDX-License-Identifier: GPL-2.0 */
/* One call of the DMA API that maps something. */
#ifndef RF_REQUEST_H
#define RF_REQUEST_H

#include "space.h"
#include "traits.h"

/* Disks are told to keep their requests within this size, as under Linux's own IOMMU drivers. */
#define RF_DISK_SEGMENT_BYTES (128 << 10)

struct rf_segment {
	u64 phys;
	u64 size;
	/* Set by rf_map(). */
	u64 address;
};

struct rf_map_request {
	struct rf_segment *segments;
	unsigned int count;
	/* VIRTIO_IOMMU_MAP_F_READ and _WRITE. */
	u32 access;
	u64 dma_mask;
	/* The bits of an address that have to equal the physical one's. */
	u32 align_mask;
	/* Coherent memory, which the device can reach exactly while it is allocated. */
	bool coherent;
	/* The coherent segment's `phys` is an address from vmalloc(), with pages all over RAM. */
	bool is_scattered;
	/* Those of its driver, and RF_SKIPS_SYNC. */
	u32 traits;
	/* The driver has said that it shares the buffer with its device, and never syncs. */
	bool never_syncs;
	/* From a scatter list, not from dma_map_page() or dma_map_single(). */
	bool is_list;
};

/* An empty buffer still gets an address, and so a page. */
static inline u32 rf_pages_of(u64 address, u64 size)
{
	return (address % PAGE_SIZE + (size ?: 1) + PAGE_SIZE - 1) >> PAGE_SHIFT;
}

static inline struct rf_span rf_span_of(const struct rf_map_request *request,
					const struct rf_segment *segment)
{
	return (struct rf_span) {
		.pfn = segment->phys >> PAGE_SHIFT,
		.pages = rf_pages_of(segment->phys, segment->size),
		.access = request->access,
		.limit = request->dma_mask >> PAGE_SHIFT,
	};
}

/* The address of a segment whose span is mapped at `io_page`. */
static inline u64 rf_address_in(u64 io_page, const struct rf_segment *segment)
{
	return (io_page << PAGE_SHIFT) + segment->phys % PAGE_SIZE;
}

#endif
