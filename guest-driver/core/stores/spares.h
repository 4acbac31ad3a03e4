/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A few chunks that stay mapped for sending, and as many for receiving. A pool gets one when it
 * cannot grow. So neither direction stops because the other has used up the cap, the guest's
 * memory, or what the host will pin. A disk also gets a large one for each direction, because its
 * writes are what frees memory.
 */
#ifndef RF_SPARES_H
#define RF_SPARES_H

#include "pool_tables.h"

/* Makes or drops spares, as far as it can, until they suit a cap of so many pages. */
void rf_spares_keep(struct rf_pools *pools, u32 cap);

/* A chunk with slots of this size, of which the first is taken, or NULL. */
struct rf_chunk *rf_spare_take(struct rf_pools *pools, u64 size, u32 access, u64 limit);
void rf_spare_give(struct rf_pools *pools, struct rf_chunk *chunk);

#endif
