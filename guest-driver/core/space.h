/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A domain's I/O addresses, cut into equal windows that each span the RAM that the guest may get.
 * Window 0 is the arena's. The others are claimed by whoever derives addresses from physical
 * ones, so the top bits of an address say who owns it. Addresses here count pages; 0 is none.
 */
#ifndef RF_SPACE_H
#define RF_SPACE_H

#include "port.h"

#define RF_WINDOWS 64
#define RF_MAX_HOLES 32
/* Tables over RAM are cut into pieces of this many pages. */
#define RF_RAM_GRANULE 64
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
	/* Whether the host may have refused a first try, for the page tables of a stray address. */
	bool is_retry;
};

/* What the host can do for a group. */
struct rf_geometry {
	u64 first, last;
	unsigned int nr_holes;
	struct { u64 first, last; } holes[RF_MAX_HOLES];
};

struct rf_range {
	u64 first, pages;
};

struct rf_owner;

struct rf_space {
	unsigned int window_shift;
	/* The arena has the start of window 0. */
	u64 arena_pages;
	/* The RAM that there was at the start, and what a window has room for. */
	u64 ram_pages, window_pages;
	/* The last entry stands for all addresses above the windows. */
	struct rf_owner *windows[RF_WINDOWS + 1];
	/* What the owner of that entry uses. */
	struct rf_range above;
	/* Windows in which a driver that has gone may still unmap something. */
	bool is_tainted[RF_WINDOWS + 1];
	struct rf_geometry geometry;
};

void rf_space_init(struct rf_space *space, const struct rf_geometry *geometry, u64 ram_pages,
		   u64 most_ram_pages);
bool rf_space_usable(const struct rf_space *space, u64 first, u64 last);
/* Claims the lowest `count` adjacent free windows. Returns their first page, or 0. */
u64 rf_space_claim(struct rf_space *space, struct rf_owner *owner, unsigned int count);
/* Claims a range above all windows. False if somebody has one there. */
bool rf_space_claim_above(struct rf_space *space, struct rf_owner *owner, struct rf_range range);
/* Takes one of the owner's ranges from it. False if it has no more. */
bool rf_space_disown(struct rf_space *space, const struct rf_owner *owner, bool taint,
		     struct rf_range *range);

/* How much of this RAM a window spans. */
static inline u64 rf_space_spanned(const struct rf_space *space, u64 ram_pages)
{
	return min_t(u64, ALIGN(ram_pages, RF_RAM_GRANULE), space->window_pages);
}

/* The span's address in the windows at `base`, or 0 if they cannot serve it. */
static inline u64 rf_space_identity(const struct rf_space *space, u64 base, unsigned int window,
				    const struct rf_span *span)
{
	u64 io_page = base + ((u64)window << space->window_shift) + span->pfn;

	if (!base || span->pfn + span->pages > space->window_pages ||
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
