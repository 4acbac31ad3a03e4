// SPDX-License-Identifier: GPL-2.0
#include "flush.h"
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
	unsigned int sent, done;
	u64 pages = 0;

	rf_txn_commit(txn);
	sent = queue_unmaps(txn, queue);
	queue->count = 0;
	if (!sent)
		return;

	done = rf_txn_commit(txn);
	txn->has_failed_unmap |= done < sent;
	for (unsigned int i = 0; i < sent; i++) {
		struct rf_flush_entry *entry = &queue->entries[i];

		if (entry->state)
			rf_page_unmapped(entry->state, i < done);
		if (i >= done)
			continue;
		pages += entry->pages;
		if (entry->state)
			rf_tally_add(entry->owner, -1);
		else
			rf_allocator_free(entry->owner, queue->lane, entry->io_page, entry->pages);
	}
	rf_count(domain->link, flushes, 1);
	rf_count(domain->link, flushed, done);
	rf_count(domain->link, pages_unmapped, pages);
}

void rf_flush_add(struct rf_txn *txn, u64 io_page, u32 pages, atomic_t *state, void *owner)
{
	struct rf_flush_queue *queue = queue_of(txn);

	queue->entries[queue->count++] = (struct rf_flush_entry) { io_page, pages, state, owner };
	if (queue->count >= READ_ONCE(txn->domain->flush_batch))
		flush(txn, queue);
}

void rf_txn_release(struct rf_txn *txn)
{
	struct rf_flush_queue *queue = txn->domain->flush_queues[txn->lane->index];

	if (queue->count && (txn->flush || !READ_ONCE(txn->domain->defers_unmaps))) {
		flush(txn, queue);
	} else if (queue->count && !queue->timer_armed) {
		queue->timer_armed = true;
		rf_timer_arm(&queue->timer, READ_ONCE(txn->domain->flush_delay_us));
	}
	rf_unlock_from_earlier(&txn->lane->lock, txn->irq_flags);
	txn->lane = NULL;
	/* Not under the lane's lock, because a console on the NIC would need that. */
	if (txn->has_failed_unmap)
		pr_err_ratelimited("ringfence: the host failed an unmap; its range is withheld\n");
}

void rf_flush_all(struct rf_domain *domain)
{
	for (unsigned int lane = 0; lane < domain->link->nr_lanes; lane++) {
		struct rf_txn txn = { .domain = domain, .flush = true };

		rf_txn_take_lane(&txn, lane);
		rf_txn_end(&txn);
	}
}

void rf_flush_and_drain(struct rf_domain *domain, struct rf_allocator *allocator)
{
	rf_flush_all(domain);
	for (unsigned int lane = 0; lane < domain->link->nr_lanes; lane++) {
		struct rf_txn txn = { .domain = domain };

		rf_txn_take_lane(&txn, lane);
		allocator->ops->drain(allocator, lane);
		rf_txn_end(&txn);
	}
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

void rf_flush_afresh(struct rf_domain *domain)
{
	for (unsigned int lane = 0; lane < domain->link->nr_lanes; lane++) {
		rf_timer_cancel(&domain->flush_queues[lane]->timer);
		timer_expired(&domain->flush_queues[lane]->timer);
	}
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
