// SPDX-License-Identifier: GPL-2.0
/* Mapping and unmapping buffers, under the domain's policy. */
#include "allocator.h"
#include "cache.h"
#include "copy.h"
#include "flush.h"
#include "grants.h"
#include "map_queue.h"
#include "policy.h"

u64 rf_map_own(struct rf_txn *txn, const struct rf_span *span)
{
	u64 io_page;

	if (!rf_txn_reserve(txn))
		return 0;
	io_page = rf_allocator_alloc(txn->domain->allocator, txn->lane->index, span);
	if (!io_page) {
		txn->error = -ENOMEM;
		return 0;
	}
	rf_txn_add(txn, RINGFENCE_OP_MAP, io_page, span, NULL);
	rf_count(txn->domain->link, pages_mapped, span->pages);
	return io_page;
}

static void unmap(struct rf_txn *txn, u64 address, u64 size, bool skip_sync)
{
	struct rf_domain *domain = txn->domain;
	u64 io_page = address >> PAGE_SHIFT;
	u32 pages = rf_pages_of(address, size);

	if (rf_space_use(&domain->space, io_page) == RF_WINDOW_DIRECT)
		return;
	if (domain->cache && rf_cache_unmap(txn, io_page, pages))
		return;
	if (domain->pools && rf_copy_unmap(txn, address, skip_sync))
		return;
	if (domain->grants)
		rf_grant_end(txn, io_page, pages);
	else
		rf_flush_add(txn, io_page, pages, NULL);
}

void rf_unmap(struct rf_txn *txn, u64 address, u64 size, bool skip_sync)
{
	rf_count(txn->domain->link, unmaps, 1);
	unmap(txn, address, size, skip_sync);
}

void rf_sync_for_cpu(struct rf_domain *domain, u64 address, u64 size)
{
	if (domain->pools)
		rf_copy_for_cpu(domain->pools, address, size);
	if (domain->grants)
		rf_grant_suspend(domain, address, size);
}

void rf_sync_for_device(struct rf_domain *domain, u64 address, u64 size)
{
	if (domain->pools)
		rf_copy_for_device(domain->pools, address, size);
	if (domain->grants)
		rf_grant_renew(domain->grants, address, size);
}

static u64 map(struct rf_txn *txn, const struct rf_map_request *request,
	       const struct rf_segment *segment)
{
	const struct rf_policy *policy = txn->domain->link->settings.policy;
	struct rf_span span = rf_span_of(request, segment);

	if (policy->map_bytes)
		return policy->map_bytes(txn, request, segment);
	return rf_address_in(request->coherent ? rf_map_own(txn, &span) : policy->map(txn, &span),
			     segment);
}

static int try_map(struct rf_domain *domain, const struct rf_map_request *request)
{
	struct rf_segment *segments = request->segments;
	struct rf_txn txn = { .domain = domain };
	struct rf_link *link = domain->link;
	unsigned int mapped, reused = 0;

	for (mapped = 0; mapped < request->count; mapped++) {
		txn.asked_host = false;
		segments[mapped].address = map(&txn, request, &segments[mapped]);
		if (!segments[mapped].address)
			break;
		reused += !txn.asked_host;
	}
	/* A device may use coherent memory without a doorbell. */
	if (txn.lane && (request->coherent || !rf_map_queue_post(&txn, request->access)))
		rf_txn_commit(&txn);

	if (txn.error) {
		/* The host ignores the unmap of a range whose map it refused. */
		while (mapped--)
			unmap(&txn, segments[mapped].address, segments[mapped].size, true);
		txn.flush = true;
	} else {
		rf_count(link, maps[request->access - 1], mapped);
		rf_count(link, reuses[request->access - 1], reused);
	}
	rf_txn_end(&txn);
	return txn.error;
}

int rf_map(struct rf_domain *domain, const struct rf_map_request *request)
{
	int error = try_map(domain, request);

	if (error == -ENOMEM) {
		rf_reclaim(domain->link);
		error = try_map(domain, request);
	}
	if (error)
		rf_count(domain->link, failures, 1);
	return error;
}
