/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A domain's I/O addresses, cut into equal windows that each span the guest's RAM.
 * Window 0 is the arena's. The others are claimed by whoever derives addresses from physical
 * ones, so the top bits of an address say who made it. Addresses here count pages; 0 is none.
 */
#ifndef RF_SPACE_H
#define RF_SPACE_H

#include "port.h"

#define RF_WINDOWS 64
#define RF_MAX_HOLES 32
/* Read, write, and both: an identity address keeps its access in its top bits. */
#define RF_ACCESS_KINDS 3
#define RF_BOTH_WAYS (VIRTIO_IOMMU_MAP_F_READ | VIRTIO_IOMMU_MAP_F_WRITE)

/* Pages that a buffer covers, and what the device may do with them. */
struct rf_span {
	u64 pfn;
	u32 pages;
	/* VIRTIO_IOMMU_MAP_F_READ and _WRITE. */
	u32 access;
	/* The last I/O page that the device can address. */
	u64 limit;
};

/* What the host can do for a group. */
struct rf_geometry {
	u64 first, last;
	/* A map that has no access but this may wait for a doorbell. */
	u32 queued_access;
	unsigned int nr_holes;
	struct { u64 first, last; } holes[RF_MAX_HOLES];
};

enum rf_window_use {
	RF_WINDOW_FREE,
	RF_WINDOW_ALLOCATOR,
	RF_WINDOW_CACHE,
	RF_WINDOW_DIRECT,
};

struct rf_space {
	struct rf_geometry geometry;
	u64 ram_pages;
	unsigned int window_shift;
	u8 windows[RF_WINDOWS];
};

void rf_space_init(struct rf_space *space, const struct rf_geometry *geometry, u64 ram_pages);
bool rf_space_usable(const struct rf_space *space, u64 first, u64 last);
/* Claims the lowest `count` adjacent free windows. Returns their first page, or 0. */
u64 rf_space_claim(struct rf_space *space, unsigned int count, enum rf_window_use use);

/* Frees every window but the arena's. */
static inline void rf_space_release(struct rf_space *space)
{
	memset(&space->windows[1], RF_WINDOW_FREE, RF_WINDOWS - 1);
}

static inline enum rf_window_use rf_space_use(const struct rf_space *space, u64 io_page)
{
	u64 window = io_page >> space->window_shift;

	return window < RF_WINDOWS ? space->windows[window] : RF_WINDOW_ALLOCATOR;
}

/* The span's address in the windows at `base`, or 0 if they cannot serve it. */
static inline u64 rf_space_identity(const struct rf_space *space, u64 base, unsigned int window,
				    const struct rf_span *span)
{
	u64 io_page = base + ((u64)window << space->window_shift) + span->pfn;

	if (!base || span->pfn + span->pages > space->ram_pages ||
	    io_page + span->pages - 1 > span->limit)
		return 0;
	return io_page;
}

/* The reverse of rf_space_identity(), as an index into `ram_pages` entries for each window. */
static inline u64 rf_space_index(const struct rf_space *space, u64 base, u64 io_page)
{
	u64 offset = io_page - base;

	return (offset >> space->window_shift) * space->ram_pages +
	       (offset & (BIT_ULL(space->window_shift) - 1));
}

#endif
