// SPDX-License-Identifier: GPL-2.0
#include "flush.h"
#include "allocator.h"
#include "cache.h"
#include "page_state.h"

static struct rf_flush_queue *queue_of(struct rf_txn *txn)
{
	return txn->domain->flush_queues[rf_txn_lane(txn)->index];
}

/* Drops the pages that were taken back, and queues an UNMAP for every other entry. */
static unsigned int queue_unmaps(struct rf_txn *txn, struct rf_flush_queue *queue)
{
	unsigned int kept = 0;

	for (unsigned int i = 0; i < queue->count; i++) {
		struct rf_flush_entry entry = queue->entries[i];
		struct rf_span span = { .pages = entry.pages };

		if (entry.state && !rf_page_begin_unmap(entry.state))
			continue;
		rf_txn_add(txn, RINGFENCE_OP_UNMAP, entry.io_page, &span, NULL);
		queue->entries[kept++] = entry;
	}
	return kept;
}

static void flush(struct rf_txn *txn, struct rf_flush_queue *queue)
{
	struct rf_domain *domain = txn->domain;
	unsigned int sent, done, cached = 0;
	u64 pages = 0;

	rf_txn_commit(txn);
	sent = queue_unmaps(txn, queue);
	queue->count = 0;
	if (!sent)
		return;

	done = rf_txn_commit(txn);
	if (done < sent)
		pr_err_ratelimited("ringfence: the host failed an unmap; %u ranges are withheld\n",
				   sent - done);
	for (unsigned int i = 0; i < sent; i++) {
		struct rf_flush_entry *entry = &queue->entries[i];

		if (entry->state)
			rf_page_unmapped(entry->state, i < done);
		if (i >= done)
			continue;
		pages += entry->pages;
		if (entry->state)
			cached++;
		else
			rf_allocator_free(domain->allocator, queue->lane, entry->io_page,
					  entry->pages);
	}
	if (cached)
		rf_cache_account(domain->cache, -(int)cached);
	rf_count(domain->link, flushes, 1);
	rf_count(domain->link, flushed, done);
	rf_count(domain->link, pages_unmapped, pages);
}

void rf_flush_add(struct rf_txn *txn, u64 io_page, u32 pages, atomic_t *state)
{
	const struct rf_settings *settings = &txn->domain->link->settings;
	struct rf_flush_queue *queue = queue_of(txn);

	queue->entries[queue->count++] = (struct rf_flush_entry) { io_page, pages, state };
	if (queue->count >= (settings->deferred ? settings->flush_batch : RINGFENCE_BATCH_MAX))
		flush(txn, queue);
}

void rf_flush_when_due(struct rf_txn *txn)
{
	const struct rf_settings *settings = &txn->domain->link->settings;
	struct rf_flush_queue *queue = queue_of(txn);

	if (!queue->count)
		return;
	if (txn->flush || !settings->deferred) {
		flush(txn, queue);
	} else if (!queue->timer_armed) {
		queue->timer_armed = true;
		rf_timer_arm(&queue->timer, settings->flush_delay_us);
	}
}

void rf_flush_lane(struct rf_domain *domain, unsigned int lane)
{
	struct rf_txn txn = { .domain = domain, .flush = true };

	rf_txn_take_lane(&txn, lane);
	rf_txn_end(&txn);
}

/* Runs on another CPU if the lane's own has gone offline. */
static void timer_expired(struct rf_timer *timer)
{
	struct rf_flush_queue *queue = container_of(timer, struct rf_flush_queue, timer);
	struct rf_txn txn = { .domain = queue->domain, .flush = true };

	rf_txn_take_lane(&txn, queue->lane);
	queue->timer_armed = false;
	rf_txn_end(&txn);
}

struct rf_flush_queue *rf_flush_queue_create(struct rf_domain *domain, unsigned int lane)
{
	struct rf_flush_queue *queue = kvzalloc(sizeof(*queue), GFP_KERNEL);

	if (queue) {
		queue->domain = domain;
		queue->lane = lane;
		rf_timer_init(&queue->timer, timer_expired);
	}
	return queue;
}

void rf_flush_queue_destroy(struct rf_flush_queue *queue)
{
	if (queue)
		rf_timer_cancel(&queue->timer);
	kvfree(queue);
}
