// SPDX-License-Identifier: GPL-2.0
/* Mapping and unmapping buffers, under the domain's policy. */
#include "allocator.h"
#include "cache.h"
#include "copy.h"
#include "flush.h"
#include "grants.h"
#include "map_queue.h"
#include "policy.h"

static u64 map_at(struct rf_txn *txn, u64 io_page, const struct rf_span *span)
{
	if (!io_page) {
		rf_count(txn->domain->link, out_of_addresses, 1);
		txn->error = -ENOMEM;
		return 0;
	}
	rf_txn_add(txn, RINGFENCE_OP_MAP, io_page, span, NULL);
	rf_count(txn->domain->link, pages_mapped, span->pages);
	return io_page;
}

u64 rf_map_own(struct rf_txn *txn, const struct rf_span *span)
{
	if (!rf_txn_reserve(txn))
		return 0;
	return map_at(txn, rf_allocator_alloc(txn->domain->allocator, txn->lane->index, span), span);
}

/* Its addresses are the arena's own, because the arena stays when the policy changes. */
static u64 map_coherent(struct rf_txn *txn, const struct rf_map_request *request,
			const struct rf_segment *segment)
{
	struct rf_span span = rf_span_of(request, segment);
	struct rf_domain *domain = txn->domain;
	u64 address = 0;

	if (domain->grants)
		address = rf_grant(txn, request, segment);
	else if (rf_txn_reserve(txn))
		address = rf_address_in(map_at(txn, rf_arena_alloc(&domain->arena,
								   order_base_2(span.pages),
								   span.limit), &span), segment);
	if (address)
		atomic_add(span.pages, &domain->coherent_pages);
	return address;
}

static void unmap_coherent(struct rf_txn *txn, u64 address, u64 size)
{
	struct rf_span span = { .pages = rf_pages_of(address, size) };
	struct rf_domain *domain = txn->domain;

	if (domain->grants) {
		rf_grant_end(txn, address >> PAGE_SHIFT, span.pages);
	} else if (rf_txn_send(txn, RINGFENCE_OP_UNMAP, address >> PAGE_SHIFT, &span)) {
		rf_arena_free(&domain->arena, address >> PAGE_SHIFT, order_base_2(span.pages));
		rf_count(domain->link, pages_unmapped, span.pages);
	}
	atomic_add_return(-(int)span.pages, &domain->coherent_pages);
}

void rf_unmap_coherent(struct rf_txn *txn, u64 address, u64 size)
{
	rf_count(txn->domain->link, unmaps, 1);
	unmap_coherent(txn, address, size);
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

	if (request->coherent)
		return map_coherent(txn, request, segment);
	if (policy->map_bytes)
		return policy->map_bytes(txn, request, segment);
	return rf_address_in(policy->map(txn, &span), segment);
}

static int try_map(struct rf_domain *domain, const struct rf_map_request *request, bool is_retry)
{
	struct rf_segment *segments = request->segments;
	struct rf_txn txn = { .domain = domain, .is_retry = is_retry };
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
		while (mapped--) {
			if (request->coherent)
				unmap_coherent(&txn, segments[mapped].address, segments[mapped].size);
			else
				unmap(&txn, segments[mapped].address, segments[mapped].size, true);
		}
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
	int error = try_map(domain, request, false);

	if (error == -ENOMEM) {
		rf_reclaim(domain->link);
		error = try_map(domain, request, true);
	}
	if (error)
		rf_count(domain->link, failures, 1);
	return error;
}
