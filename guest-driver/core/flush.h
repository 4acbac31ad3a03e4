/* SPDX-License-Identifier: GPL-2.0 */
/* A lane's queue of unmaps. An address is reused only after the host has acknowledged its flush. */
#ifndef RF_FLUSH_H
#define RF_FLUSH_H

#include "txn.h"

struct rf_flush_queue {
	struct rf_timer timer;
	bool timer_armed;
	struct rf_domain *domain;
	unsigned int lane;
	unsigned int count;
	struct rf_flush_entry {
		u64 io_page;
		u32 pages;
		/* The cached page; NULL for a range from the allocator. */
		atomic_t *state;
	} entries[RINGFENCE_BATCH_MAX];
};

struct rf_flush_queue *rf_flush_queue_create(struct rf_domain *domain, unsigned int lane);
void rf_flush_queue_destroy(struct rf_flush_queue *queue);

void rf_flush_add(struct rf_txn *txn, u64 io_page, u32 pages, atomic_t *state);
/* Flushes now if the policy or the transaction asks for it, and else sets the timer. */
void rf_flush_when_due(struct rf_txn *txn);
void rf_flush_lane(struct rf_domain *domain, unsigned int lane);

#endif
