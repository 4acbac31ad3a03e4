/* SPDX-License-Identifier: GPL-2.0 */
/* Unmapping for a driver that frees its receive pages without doing that. */
#ifndef RF_FORGOTTEN_H
#define RF_FORGOTTEN_H

#include <linux/xarray.h>

struct device;
struct rf_group;

struct rf_forgotten {
	/* By I/O page: the physical address of each mapped receive page, plus its order. */
	struct xarray pages;
	/* Both are covered by the array's lock. */
	unsigned long count, next_search;
};

void rf_forgotten_init(struct rf_forgotten *forgotten);
/* Unmaps what the group's drivers have freed by now. */
void rf_forgotten_sweep(struct rf_group *group);
/* The device's driver has gone, or has stopped its interface. Unmaps all the receive pages that it had. */
void rf_forgotten_release(struct device *dev);

#endif
