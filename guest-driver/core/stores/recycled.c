// SPDX-License-Identifier: GPL-2.0
#include "recycled.h"
#include "pools.h"
#include "slots.h"

/* A page's two exits cost as much as the copies of this many packets. */
#define PACKETS_PER_PAGE 512
#define FULL_PACKET 1514
/* A guest that has fallen behind recycles nothing. It must not spend long on that lesson. */
#define MOST_SAVED_PAGES 64
/* The pages that may go in place without savings: at first, while a page pool grows, and after a sweep. */
#define FIRST_TRIAL_PAGES 512
#define LEAST_TRIAL_PAGES 8
#define MOST_TRIAL_PAGES 256

struct recycled {
	struct rf_own own;
	/* Packets that have arrived in place, less those that have paid for pages. */
	long __percpu *savings;
	/* Pages that have got a copy, and that count and the link's copied bytes at the last sweep. */
	long __percpu *copies;
	long last_copies, last_bytes;
	atomic_t trial_pages;
	/* Copied pages to which the store has a reference, and how many others had their turn before. */
	u64 held[MOST_TRIAL_PAGES];
	unsigned int nr_held, nr_passed;
};

static struct recycled *self(struct rf_store *store)
{
	return container_of(store, struct recycled, own.store);
}

/* A driver fills its rings outside of interrupts, and replaces single pages within them. */
bool rf_recycled_can_pay(struct rf_store *store)
{
	return !rf_in_interrupt() || this_cpu_read(*self(store)->savings) >= PACKETS_PER_PAGE ||
	       atomic_read(&self(store)->trial_pages) > 0;
}

bool rf_recycled_pay(struct rf_store *store)
{
	long saved = this_cpu_read(*self(store)->savings);

	if (!rf_in_interrupt())
		return true;
	if (saved < PACKETS_PER_PAGE)
		return atomic_dec_if_positive(&self(store)->trial_pages) >= 0;
	this_cpu_add(*self(store)->savings,
		     min_t(long, saved, MOST_SAVED_PAGES * PACKETS_PER_PAGE) - saved - PACKETS_PER_PAGE);
	return true;
}

void rf_recycled_note_copy(struct rf_store *store)
{
	this_cpu_add(*self(store)->copies, 1);
}

static void note_packet(struct rf_store *store, u64 address, u64 size)
{
	this_cpu_add(*self(store)->savings, 1);
}

static void do_nothing(struct rf_store *store, u64 address, u64 size)
{
}

/* Its syncs only count savings, which nothing spends while the syncs rest. */
static bool recycled_syncs_received(struct rf_store *store)
{
	return false;
}

static void let_go(struct recycled *recycled)
{
	while (recycled->nr_held)
		rf_page_let_go(recycled->held[--recycled->nr_held]);
}

/*
 * A driver would recycle a copied page for ever. It replaces one that has a second reference, and
 * the new page can then go in place.
 */
static void oust_copies(struct recycled *recycled, struct rf_pools *pools, unsigned int count)
{
	unsigned int found = rf_pools_list_received(pools, recycled->nr_passed, recycled->held, count);

	/* The pages that stay are not in use, so the next sweep goes on to others. */
	recycled->nr_passed = found < count ? 0 : recycled->nr_passed + found;
	for (unsigned int i = 0; i < found; i++)
		if (rf_page_try_hold(recycled->held[i]))
			recycled->held[recycled->nr_held++] = recycled->held[i];
}

/* The pages that the copied bytes since the last sweep would have paid for, beyond the new copies. */
static long missed_pages(struct recycled *recycled)
{
	long bytes = rf_sum((long __percpu *)&recycled->own.store.counters->bytes_copied);
	long copies = rf_sum(recycled->copies);
	long missed = (bytes - recycled->last_bytes) / (PACKETS_PER_PAGE * FULL_PACKET) -
		      (copies - recycled->last_copies);

	recycled->last_bytes = bytes;
	recycled->last_copies = copies;
	return min_t(long, missed, MOST_TRIAL_PAGES);
}

static void recycled_sweep(struct rf_store *store, bool ages)
{
	struct recycled *recycled = self(store);
	long missed = missed_pages(recycled);

	let_go(recycled);
	if (missed < 0)
		atomic_set_release(&recycled->trial_pages, 0);
	else if (atomic_read(&recycled->trial_pages) < max_t(long, missed, LEAST_TRIAL_PAGES))
		atomic_set_release(&recycled->trial_pages, max_t(long, missed, LEAST_TRIAL_PAGES));
	if (missed <= 0 || store->is_retired || !store->domain->may_recycle)
		return;
	rf_for_each_store(other, store->domain)
		if (other->ops == &rf_pools && !other->is_retired)
			return oust_copies(recycled, rf_pools_of(other), missed);
}

static int recycled_start(struct rf_store *store, const struct rf_settings *settings)
{
	struct recycled *recycled = self(store);

	recycled->savings = alloc_percpu(long);
	recycled->copies = alloc_percpu(long);
	if (!recycled->savings || !recycled->copies)
		return -ENOMEM;
	/* Earlier copies do not count. */
	missed_pages(recycled);
	atomic_set_release(&recycled->trial_pages, FIRST_TRIAL_PAGES);
	return rf_own_start(store, settings);
}

static void recycled_stop(struct rf_store *store)
{
	let_go(self(store));
	rf_own_stop(store);
	free_percpu(self(store)->savings);
	free_percpu(self(store)->copies);
}

const struct rf_store_ops rf_recycled = {
	.size = sizeof(struct recycled),
	.shape = rf_own_shape,
	.start = recycled_start,
	.sweep = recycled_sweep,
	.syncs_received = recycled_syncs_received,
	.stop = recycled_stop,
	.unmap = rf_own_unmap,
	.sync_for_cpu = note_packet,
	.sync_for_device = do_nothing,
	.reclaim = rf_own_reclaim,
};
