/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Grants: which bytes a descriptor may name. They stand in a table that the host reads at a
 * doorbell, so making one costs no exit. Nor does ending one, unless the device still has it.
 *
 * No more entries are used than the host keeps pages, so a map fails before the host would.
 */
#ifndef RF_GRANTS_H
#define RF_GRANTS_H

#include "../store.h"

struct rf_grants {
	struct rf_store store;
	struct rf_allocator *allocator;
	/* The table's entries, and how many of them the host's limits leave usable. */
	u64 count, usable;
	/* Both by I/O page. */
	struct ringfence_grant *table;
	/* The bytes of the page that are mapped. No sync grants more. */
	struct rf_extent { u16 start, end; } *extents;
};

extern const struct rf_store_ops rf_grants;

/* The address, or 0 with txn->error set. */
u64 rf_grant(struct rf_store *store, struct rf_txn *txn, const struct rf_map_request *request,
	     const struct rf_segment *segment);

#endif
