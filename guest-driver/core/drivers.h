/* SPDX-License-Identifier: GPL-2.0 */
/* The table that says, for each driver, which of its buffers are safe to copy. */
#ifndef RF_DRIVERS_H
#define RF_DRIVERS_H

#include "traits.h"

struct rf_driver {
	const char *name;
	u32 traits;
	/* For the operator: why buffers go in place. The host shows it. */
	const char *reason;
};

/* By the name in /sys/bus/pci/drivers. An unknown driver gets a row that copies nothing. */
const struct rf_driver *rf_driver_find(const char *name);

#endif
