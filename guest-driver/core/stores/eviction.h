/* SPDX-License-Identifier: GPL-2.0 */
/* Taking idle pages out of a cache: at its cap, after their idle time, by place, or all at once. */
#ifndef RF_EVICTION_H
#define RF_EVICTION_H

#include "leaves.h"

/*
 * The cap counts idle pages. To know them at each unmap would take a sum over all CPUs, so that is
 * made at a miss and at a sweep, and gives a limit on all mapped pages. Returns those in use.
 */
u32 rf_cache_refresh_limit(struct rf_cache *cache);

/* The others run under RCU. Call this one before adding a page. */
void rf_evict_if_full(struct rf_cache *cache, struct rf_txn *txn);
/* Evicts what is over the limit. With `ages`, RF_AGINGS_PER_IDLE_TIME times in each idle time. */
void rf_evict_surplus(struct rf_cache *cache, bool ages);
/* These two queue the unmaps; the caller flushes. The range is of physical pages. */
void rf_evict_all(struct rf_cache *cache);
void rf_evict_range(struct rf_cache *cache, struct rf_range pages);

#endif
