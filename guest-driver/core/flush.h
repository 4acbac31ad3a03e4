/* SPDX-License-Identifier: GPL-2.0 */
/* A lane's queue of unmaps. An address is reused only after the host has acknowledged its flush. */
#ifndef RF_FLUSH_H
#define RF_FLUSH_H

#include "allocator.h"
#include "tally.h"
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
		/* Of a cached page, whose owner is a tally. Any other's is an allocator. */
		atomic_t *state;
		void *owner;
	} entries[RINGFENCE_BATCH_MAX];
};

struct rf_flush_queue *rf_flush_queue_create(struct rf_domain *domain, unsigned int lane);
void rf_flush_queue_destroy(struct rf_flush_queue *queue);

void rf_flush_add(struct rf_txn *txn, u64 io_page, u32 pages, atomic_t *state, void *owner);
void rf_flush_all(struct rf_domain *domain);
/* Afterwards the allocator keeps no free address from the arena. */
void rf_flush_and_drain(struct rf_domain *domain, struct rf_allocator *allocator);
/* Flushes all and forgets the timers, which an earlier delay may have set. It may sleep. */
void rf_flush_afresh(struct rf_domain *domain);

void rf_txn_release(struct rf_txn *txn);

/* Flushes if that is due, or else sets the timer, and gives the lane back. */
static inline void rf_txn_end(struct rf_txn *txn)
{
	if (txn->lane)
		rf_txn_release(txn);
}

#endif
