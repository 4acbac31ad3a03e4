/* SPDX-License-Identifier: GPL-2.0 */
/* Coherent memory, which a device reaches exactly while it is allocated. */
#ifndef RF_COHERENT_H
#define RF_COHERENT_H

#include "../store.h"

extern const struct rf_store_ops rf_coherent;

#endif
