// SPDX-License-Identifier: GPL-2.0
#include "space.h"

/* 4 GiB, so that the arena has every address of a 32-bit device. */
#define MIN_WINDOW_SHIFT 20
/* Enough for the stores of any two policies. RAM that may never come does not get their room. */
#define FEWEST_WINDOWS 8

void rf_space_init(struct rf_space *space, const struct rf_geometry *geometry, u64 ram_pages,
		   u64 most_ram_pages)
{
	unsigned int least = max_t(unsigned int, MIN_WINDOW_SHIFT, order_base_2(ram_pages));
	unsigned int shift = least;

	most_ram_pages = ALIGN(max_t(u64, ram_pages, most_ram_pages), RF_RAM_GRANULE);
	while (BIT_ULL(shift) < most_ram_pages && (geometry->last + 1) >> (shift + 1) >= FEWEST_WINDOWS)
		shift++;
	*space = (struct rf_space) {
		.geometry = *geometry,
		.arena_pages = BIT_ULL(least),
		.ram_pages = ALIGN(ram_pages, RF_RAM_GRANULE),
		.window_pages = min_t(u64, most_ram_pages, BIT_ULL(shift)),
		.window_shift = shift,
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

/* The first of them, or 0. */
static u64 find_windows(const struct rf_space *space, unsigned int count, bool takes_tainted)
{
	unsigned int run = 0;

	for (u64 window = 1; window < RF_WINDOWS; window++) {
		u64 first = window << space->window_shift;

		if (space->windows[window] || (space->is_tainted[window] && !takes_tainted) ||
		    !rf_space_usable(space, first, first + space->window_pages - 1))
			run = 0;
		else if (++run == count)
			return window + 1 - count;
	}
	return 0;
}

u64 rf_space_claim(struct rf_space *space, struct rf_owner *owner, unsigned int count)
{
	u64 first = find_windows(space, count, false) ?: find_windows(space, count, true);

	for (unsigned int i = 0; first && i < count; i++)
		WRITE_ONCE(space->windows[first + i], owner);
	return first << space->window_shift;
}

bool rf_space_claim_above(struct rf_space *space, struct rf_owner *owner, struct rf_range range)
{
	if (space->windows[RF_WINDOWS] || space->is_tainted[RF_WINDOWS])
		return false;
	space->above = range;
	WRITE_ONCE(space->windows[RF_WINDOWS], owner);
	return true;
}

bool rf_space_disown(struct rf_space *space, const struct rf_owner *owner, bool taint,
		     struct rf_range *range)
{
	for (u64 window = 1; window <= RF_WINDOWS; window++) {
		if (space->windows[window] != owner)
			continue;
		WRITE_ONCE(space->windows[window], NULL);
		space->is_tainted[window] |= taint;
		*range = (struct rf_range) { window << space->window_shift, space->window_pages };
		if (window == RF_WINDOWS)
			*range = space->above;
		return true;
	}
	return false;
}
