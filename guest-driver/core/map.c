// SPDX-License-Identifier: GPL-2.0
/* Mapping and unmapping buffers, under the domain's policy. */
#include "allocator.h"
#include "cache.h"
#include "flush.h"
#include "policy.h"

/* An empty buffer still gets an address, and so a page. */
static u32 pages_of(u64 address, u64 size)
{
	return (address % PAGE_SIZE + (size ?: 1) + PAGE_SIZE - 1) >> PAGE_SHIFT;
}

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

static void unmap_pages(struct rf_txn *txn, u64 address, u64 size)
{
	u64 io_page = address >> PAGE_SHIFT;
	u32 pages = pages_of(address, size);

	if (rf_space_use(&txn->domain->space, io_page) == RF_WINDOW_DIRECT)
		return;
	if (!txn->domain->cache || !rf_cache_unmap(txn, io_page, pages))
		rf_flush_add(txn, io_page, pages, NULL);
}

void rf_unmap(struct rf_txn *txn, u64 address, u64 size)
{
	rf_count(txn->domain->link, unmaps, 1);
	unmap_pages(txn, address, size);
}

static int try_map(struct rf_domain *domain, const struct rf_map_request *request)
{
	struct rf_segment *segments = request->segments;
	struct rf_txn txn = { .domain = domain };
	struct rf_link *link = domain->link;
	unsigned int mapped, reused = 0;

	for (mapped = 0; mapped < request->count; mapped++) {
		struct rf_segment *segment = &segments[mapped];
		struct rf_span span = {
			.pfn = segment->phys >> PAGE_SHIFT,
			.pages = pages_of(segment->phys, segment->size),
			.access = request->access,
			.limit = request->dma_mask >> PAGE_SHIFT,
		};
		u64 io_page;

		txn.asked_host = false;
		io_page = request->own_mapping ? rf_map_own(&txn, &span) :
						 link->settings.policy->map(&txn, &span);
		if (!io_page)
			break;
		segment->address = (io_page << PAGE_SHIFT) + segment->phys % PAGE_SIZE;
		reused += !txn.asked_host;
	}
	if (txn.lane)
		rf_txn_commit(&txn);

	if (txn.error) {
		/* The host ignores the unmap of a range whose map it refused. */
		while (mapped--)
			unmap_pages(&txn, segments[mapped].address, segments[mapped].size);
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
