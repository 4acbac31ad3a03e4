/* SPDX-License-Identifier: GPL-2.0 */
/* Taking idle pages out of a cache: at its cap, after their idle time, or all at once. */
#ifndef RF_EVICTION_H
#define RF_EVICTION_H

#include "cache.h"

/* Call before adding a page. */
void rf_evict_if_full(struct rf_txn *txn);
/* Call RF_SWEEPS_PER_IDLE_TIME times in each idle time. */
void rf_evict_aged(struct rf_cache *cache);
/* Queues the unmaps; the caller flushes. */
void rf_evict_all(struct rf_cache *cache);
/* Gives the arena back the ranges of leaves that have nothing mapped. */
void rf_return_borrowed(struct rf_cache *cache);

#endif
