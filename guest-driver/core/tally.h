/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A count that all vCPUs change. To keep it exact they write one cache line, so it is exact only
 * while somebody needs that.
 */
#ifndef RF_TALLY_H
#define RF_TALLY_H

#include "port.h"

struct rf_tally {
	atomic_t total;
	bool is_exact;
	/* What `total` lacks. */
	long __percpu *unsummed;
};

static inline void rf_tally_add(struct rf_tally *tally, int change)
{
	if (READ_ONCE(tally->is_exact))
		atomic_add(change, &tally->total);
	else
		this_cpu_add(*tally->unsummed, change);
}

/* Call it a grace period after `is_exact` was set. */
static inline void rf_tally_sum(struct rf_tally *tally)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		atomic_add(*per_cpu_ptr(tally->unsummed, cpu), &tally->total);
		*per_cpu_ptr(tally->unsummed, cpu) = 0;
	}
}

#endif
