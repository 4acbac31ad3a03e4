/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Receive pages in place, each with a mapping of its own. Such a page costs two exits, and saves a
 * copy for each packet that arrives in it. So the store takes a new page only as those savings pay.
 */
#ifndef RF_RECYCLED_H
#define RF_RECYCLED_H

#include "own.h"

/* Its buffers are mapped by rf_own_map(). */
extern const struct rf_store_ops rf_recycled;

/* Whether the next page is to go in place. Only rf_recycled_pay() spends the savings. */
bool rf_recycled_can_pay(struct rf_store *store);
bool rf_recycled_pay(struct rf_store *store);
/* A page could not be paid for, and gets a copy. */
void rf_recycled_note_copy(struct rf_store *store);

#endif
