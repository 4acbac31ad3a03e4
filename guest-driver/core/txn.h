/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A transaction gathers the host's share of one DMA API call into one exit.
 * It takes its vCPU's lane only when it first needs it, so a cache hit takes no lock.
 * rf_txn_end(), in flush.h, gives the lane back.
 */
#ifndef RF_TXN_H
#define RF_TXN_H

#include "domain.h"

/* An operation counts its pages in 32 bits. No mapping crosses a multiple of this. */
#define RF_MOST_PAGES BIT_ULL(31)

struct rf_txn {
	struct rf_domain *domain;
	struct rf_lane *lane;
	unsigned long irq_flags;
	/* The first failure. No map is queued after it. */
	int error;
	/* Flush at the end even if invalidation is deferred. */
	bool flush;
	bool asked_host;
	/* The same maps have failed once, for lack of room. */
	bool is_retry;
	bool has_failed_unmap;
};

struct rf_lane *rf_txn_take_lane(struct rf_txn *txn, unsigned int index);

static inline struct rf_lane *rf_txn_lane(struct rf_txn *txn)
{
	return txn->lane ?: rf_txn_take_lane(txn, rf_own_lane(txn->domain->link));
}

/* Makes room for one operation. False if the transaction has failed. */
bool rf_txn_reserve(struct rf_txn *txn);
void rf_txn_add(struct rf_txn *txn, u8 type, u64 io_page, const struct rf_span *span,
		atomic_t *waiting);
/* Queues a buffer's own mapping, in reserved room. Fails the transaction if `io_page` is 0. */
bool rf_txn_map_at(struct rf_txn *txn, u64 io_page, const struct rf_span *span);
/* Whether this transaction has queued the map that `state` waits for. */
bool rf_txn_awaits(const struct rf_txn *txn, const atomic_t *state);
/* Sends what is queued. Returns how many operations the host applied. */
unsigned int rf_txn_commit(struct rf_txn *txn);

/* Sends an empty batch, which has the host apply the map queues. What is on the lane stays there. */
void rf_txn_nudge(struct rf_txn *txn);
/* Sends one operation, after whatever is queued. False if the host refused it. */
bool rf_txn_send(struct rf_txn *txn, u8 type, u64 io_page, const struct rf_span *span);
/* Empties the lane, and tells the pages that waited whether their maps were among the `done`. */
void rf_txn_settle(struct rf_txn *txn, unsigned int done);

#endif
