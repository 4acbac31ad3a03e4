/* SPDX-License-Identifier: GPL-2.0 */
/* Memory that stays mapped, in which devices get copies of buffers. */
#ifndef RF_POOLS_H
#define RF_POOLS_H

#include "copy.h"

extern const struct rf_store_ops rf_pools;

#endif
