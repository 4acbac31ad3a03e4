/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Maps that wait in memory until the host sees a doorbell or a request. A lane queues no more
 * pages than the host has given it credit for, so none of them fails at a limit.
 */
#ifndef RF_MAP_QUEUE_H
#define RF_MAP_QUEUE_H

#include "flush.h"

struct rf_map_queue {
	u64 pfn;
	/* Pages queued since the start. */
	u32 spent;
} ____cacheline_aligned;

/* If it fails, all maps are made at once. */
void rf_map_queues_create(struct rf_domain *domain);
/* Maps may go on meanwhile. */
void rf_map_queues_destroy(struct rf_domain *domain);
/* Queues all of the transaction's maps in place of an exit. False if it queued none. */
bool rf_map_queue_post(struct rf_txn *txn, u32 access);

#endif
