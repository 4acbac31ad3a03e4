// SPDX-License-Identifier: GPL-2.0
#include "space.h"

/* 4 GiB, so that the arena has every address of a 32-bit device. */
#define MIN_WINDOW_SHIFT 20
/* Tables over RAM are cut into pieces of this many pages. */
#define RAM_GRANULE 64

void rf_space_init(struct rf_space *space, const struct rf_geometry *geometry, u64 ram_pages)
{
	*space = (struct rf_space) {
		.geometry = *geometry,
		.ram_pages = ALIGN(ram_pages, RAM_GRANULE),
		.window_shift = max_t(unsigned int, MIN_WINDOW_SHIFT, order_base_2(ram_pages)),
		.windows[0] = RF_WINDOW_ALLOCATOR,
	};
}

bool rf_space_usable(const struct rf_space *space, u64 first, u64 last)
{
	const struct rf_geometry *geometry = &space->geometry;

	for (unsigned int i = 0; i < geometry->nr_holes; i++)
		if (geometry->holes[i].first <= last && first <= geometry->holes[i].last)
			return false;
	return geometry->first <= first && last <= geometry->last;
}

u64 rf_space_claim(struct rf_space *space, unsigned int count, enum rf_window_use use)
{
	unsigned int run = 0;

	for (u64 window = 1; window < RF_WINDOWS; window++) {
		u64 first = window << space->window_shift;

		if (space->windows[window] != RF_WINDOW_FREE ||
		    !rf_space_usable(space, first, first + space->ram_pages - 1)) {
			run = 0;
		} else if (++run == count) {
			memset(&space->windows[window + 1 - count], use, count);
			return (window + 1 - count) << space->window_shift;
		}
	}
	return 0;
}
