/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Grants: which bytes a descriptor may name. They stand in a table that the host reads at a
 * doorbell, so making one costs no exit. Nor does ending one, unless the device still has it.
 *
 * The table has as many entries as the host keeps pages, so a map fails before the host would.
 */
#ifndef RF_GRANTS_H
#define RF_GRANTS_H

#include "txn.h"

struct rf_grants {
	u64 count;
	/* Both by I/O page. */
	struct ringfence_grant *table;
	/* The bytes of the page that are mapped. No sync grants more. */
	struct rf_extent { u16 start, end; } *extents;
};

int rf_grants_create(struct rf_domain *domain);
void rf_grants_destroy(struct rf_domain *domain);

/* The address, or 0 with txn->error set. */
u64 rf_grant(struct rf_txn *txn, const struct rf_map_request *request,
	     const struct rf_segment *segment);
void rf_grant_end(struct rf_txn *txn, u64 io_page, u32 pages);
/* Ends the grants that these bytes touch. Their addresses stay the buffer's. */
void rf_grant_suspend(struct rf_domain *domain, u64 address, u64 size);
/* Grants these bytes afresh, in place of what their pages had. */
void rf_grant_renew(struct rf_grants *grants, u64 address, u64 size);

#endif
