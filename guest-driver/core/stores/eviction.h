/* SPDX-License-Identifier: GPL-2.0 */
/* Taking idle pages out of a cache: at its cap, after their idle time, or all at once. */
#ifndef RF_EVICTION_H
#define RF_EVICTION_H

#include "leaves.h"

/* All three run under RCU. Call this one before adding a page. */
void rf_evict_if_full(struct rf_cache *cache, struct rf_txn *txn);
/* Call RF_AGINGS_PER_IDLE_TIME times in each idle time. */
void rf_evict_aged(struct rf_cache *cache);
/* Queues the unmaps; the caller flushes. */
void rf_evict_all(struct rf_cache *cache);

#endif
