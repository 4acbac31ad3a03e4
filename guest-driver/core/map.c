// SPDX-License-Identifier: GPL-2.0
#include "map.h"
#include "map_queue.h"
#include "policy.h"

void rf_reclaim(struct rf_link *link)
{
	for (struct rf_domain *domain = smp_load_acquire(&link->domains); domain;
	     domain = smp_load_acquire(&domain->next))
		rf_for_each_store(store, domain)
			if (store->ops->reclaim)
				store->ops->reclaim(store);
}

void rf_forget(struct rf_link *link, const struct rf_range *ranges, unsigned int count)
{
	for (struct rf_domain *domain = smp_load_acquire(&link->domains); domain;
	     domain = smp_load_acquire(&domain->next)) {
		rf_for_each_store(store, domain)
			for (unsigned int i = 0; store->ops->forget && i < count; i++)
				store->ops->forget(store, ranges[i]);
		rf_flush_all(domain);
	}
}

static __always_inline u64 map(const struct rf_setup *setup, struct rf_txn *txn,
			       const struct rf_map_request *request,
			       const struct rf_segment *segment)
{
	if (request->coherent)
		return setup->stores[RF_ROLE_COHERENT]->ops->map(setup->stores[RF_ROLE_COHERENT],
								 txn, request, segment);
	return setup->policy->map(setup->stores, txn, request, segment);
}

/* The host ignores the unmap of a range whose map it refused. */
static noinline void take_back(struct rf_txn *txn, const struct rf_segment *segments,
			       unsigned int count)
{
	while (count--)
		rf_give_to_store(txn, segments[count].address, segments[count].size, true);
	txn->flush = true;
}

static __always_inline int try_map(struct rf_domain *domain, const struct rf_setup *setup,
				   const struct rf_map_request *request, unsigned int count,
				   bool is_retry)
{
	struct rf_segment *segments = request->segments;
	struct rf_txn txn = { .domain = domain, .is_retry = is_retry };
	unsigned int mapped, reused = 0;

	for (mapped = 0; mapped < count; mapped++) {
		txn.asked_host = false;
		segments[mapped].address = map(setup, &txn, request, &segments[mapped]);
		if (!segments[mapped].address)
			break;
		reused += !txn.asked_host;
	}
	/* A device may use coherent memory without a doorbell. */
	if (txn.lane && (request->coherent || !rf_map_queue_post(&txn, request->access)))
		rf_txn_commit(&txn);

	if (txn.error) {
		take_back(&txn, segments, mapped);
	} else {
		rf_count(domain->link, maps[request->access - 1], count);
		rf_count(domain->link, reuses[request->access - 1], reused);
	}
	rf_txn_end(&txn);
	return txn.error;
}

static noinline int map_list(struct rf_domain *domain, const struct rf_setup *setup,
			     const struct rf_map_request *request, bool is_retry)
{
	return try_map(domain, setup, request, request->count, is_retry);
}

int rf_map(struct rf_domain *domain, const struct rf_map_request *request)
{
	const struct rf_setup *setup = smp_load_acquire(&domain->setup);
	int error;

	if (!setup) {
		rf_note_lack(domain, RF_LACKS_POLICY);
		return -ENOMEM;
	}
	/* Most maps are of one buffer, and get code without a loop. */
	if (request->count == 1)
		error = try_map(domain, setup, request, 1, false);
	else
		error = map_list(domain, setup, request, false);
	if (likely(!error))
		return 0;

	if (error == -ENOMEM) {
		rf_reclaim(domain->link);
		error = map_list(domain, setup, request, true);
	}
	if (error)
		rf_count(domain->link, failures, 1);
	return error;
}

u64 rf_map_plain(struct rf_store *const *stores, u64 phys, u64 size, u32 access, u64 dma_mask,
		 u32 traits)
{
	struct rf_segment segment = { phys, size };
	struct rf_map_request request = { &segment, 1, access, dma_mask, .traits = traits };

	return rf_map(stores[RF_ROLE_COHERENT]->domain, &request) ? 0 : segment.address;
}
