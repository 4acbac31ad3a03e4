// SPDX-License-Identifier: GPL-2.0
#include "map_queue.h"

static bool is_allowed(struct ringfence_map_queue *shared, u32 access)
{
	return !(access & ~smp_load_acquire(rf_host_word(shared->access)));
}

/* The host weighs these against the doorbells, to see which of those are worth a trap. */
static void count_wanted(struct ringfence_map_queue *shared, u32 access)
{
	for (unsigned int i = 0; i < ARRAY_SIZE(shared->wanted); i++)
		WRITE_ONCE(*rf_host_word(shared->wanted[i]),
			   *rf_host_word(shared->wanted[i]) + (access >> i & 1));
}

bool rf_map_queue_post(struct rf_txn *txn, u32 access)
{
	struct rf_lane *lane = txn->lane;
	struct ringfence_map_queue *shared;
	struct rf_map_queue *queue;
	u32 produced, consumed;
	u64 pages = 0;

	if (!smp_load_acquire(&txn->domain->queues_maps) || !lane->count || txn->error)
		return false;
	queue = &txn->domain->map_queues[lane->index];
	shared = phys_to_virt(queue->pfn << PAGE_SHIFT);
	count_wanted(shared, access);
	if (!is_allowed(shared, access))
		return false;
	produced = le32_to_cpu(shared->produced);
	consumed = smp_load_acquire(rf_host_word(shared->consumed));
	for (unsigned int i = 0; i < lane->count; i++)
		pages += le32_to_cpu(lane->request.ops[i].pages);
	if (produced - consumed + lane->count > RINGFENCE_MAP_QUEUE_OPS ||
	    pages > READ_ONCE(*rf_host_word(shared->credit)) - queue->spent)
		return false;

	for (unsigned int i = 0; i < lane->count; i++)
		shared->ops[produced++ % RINGFENCE_MAP_QUEUE_OPS] = lane->request.ops[i];
	queue->spent += pages;
	/* Before the pages go live: another vCPU may then use one, and ring a doorbell. */
	xchg(rf_host_word(shared->produced), produced);
	/* The host may have stopped trapping meanwhile, after its last look at the queue. */
	if (unlikely(!is_allowed(shared, access)))
		rf_txn_nudge(txn);
	rf_txn_settle(txn, lane->count);
	return true;
}

void rf_map_queues_create(struct rf_domain *domain)
{
	unsigned int nr_lanes = domain->link->nr_lanes;
	struct rf_txn txn = { .domain = domain };

	domain->map_queues = kcalloc(nr_lanes, sizeof(*domain->map_queues), GFP_KERNEL);
	if (!domain->map_queues)
		return;
	for (unsigned int lane = 0; lane < nr_lanes; lane++) {
		struct rf_span page = { rf_pages_alloc(0, GFP_KERNEL), 1, RF_BOTH_WAYS };

		domain->map_queues[lane].pfn = page.pfn;
		if (page.pfn)
			rf_txn_send(&txn, RINGFENCE_OP_MAP_QUEUE, 0, &page);
		rf_txn_end(&txn);
		if (!page.pfn || txn.error)
			return rf_map_queues_destroy(domain);
	}
	smp_store_release(&domain->queues_maps, true);
}

void rf_map_queues_destroy(struct rf_domain *domain)
{
	struct rf_txn txn = { .domain = domain };
	struct rf_span none = {};

	if (!domain->map_queues)
		return;
	WRITE_ONCE(domain->queues_maps, false);
	/* Maps are queued under a lane's lock, so after this none is. */
	rf_flush_all(domain);
	rf_txn_send(&txn, RINGFENCE_OP_MAP_QUEUE, 0, &none);
	rf_txn_end(&txn);
	/* Pages that the host may still write are not given to anyone else. */
	for (unsigned int lane = 0; lane < domain->link->nr_lanes && !txn.error; lane++)
		if (domain->map_queues[lane].pfn)
			rf_pages_free(domain->map_queues[lane].pfn, 0);
	kfree(domain->map_queues);
	domain->map_queues = NULL;
}
