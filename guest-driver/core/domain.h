/* SPDX-License-Identifier: GPL-2.0 */
/* One I/O address space, and the calls that the DMA API comes down to. */
#ifndef RF_DOMAIN_H
#define RF_DOMAIN_H

#include "arena.h"

/* What this many sweeps have found idle goes at the next. */
#define RF_SWEEPS_PER_IDLE_TIME 2

struct rf_txn;

struct rf_domain {
	struct rf_link *link;
	struct rf_domain *next;
	u32 id;
	/* The window that holds all RAM, or 0. */
	u64 direct_page;
	struct rf_cache *cache;
	struct rf_grants *grants;
	struct rf_pools *pools;
	/* For each lane, if maps are ordered by doorbell. */
	struct rf_map_queue *map_queues;
	struct rf_allocator *allocator;
	struct rf_flush_queue **flush_queues;
	/* What is allocated now. Except under software, it outlasts a change of policy. */
	atomic_t coherent_pages;
	struct rf_space space;
	struct rf_arena arena;
};

struct rf_segment {
	u64 phys;
	u64 size;
	/* Set by rf_map(). */
	u64 address;
};

struct rf_map_request {
	struct rf_segment *segments;
	unsigned int count;
	/* VIRTIO_IOMMU_MAP_F_READ and _WRITE. */
	u32 access;
	u64 dma_mask;
	/* The bits of an address that have to equal the physical one's. */
	u32 align_mask;
	/* Coherent memory, which the device can reach exactly while it is allocated. */
	bool coherent;
	/* The buffer stays the CPU's until a sync for the device. */
	bool skip_sync;
	/* The driver has said that it shares the buffer with its device, and never syncs. */
	bool never_syncs;
	/* From a scatter list, not from dma_map_page() or dma_map_single(). */
	bool is_list;
	bool for_storage;
};

/* The host must know domain `id` already. On failure, call rf_domain_destroy(). */
int rf_domain_init(struct rf_domain *domain, struct rf_link *link, u32 id,
		   const struct rf_geometry *geometry);
void rf_domain_destroy(struct rf_domain *domain);
/*
 * To change the link's policy: with no buffer mapped, stop each domain, set the policy, and
 * start them. A domain that failed to start has to be stopped too.
 */
void rf_domain_stop(struct rf_domain *domain);
int rf_domain_start(struct rf_domain *domain);
/* Gives back what has been idle. Returns the milliseconds until the next call, or 0 for none. */
u32 rf_domain_sweep(struct rf_domain *domain);

/* Maps all segments or none, in one exit for each RINGFENCE_BATCH_MAX mappings. */
int rf_map(struct rf_domain *domain, const struct rf_map_request *request);
/* Takes effect at rf_txn_end(), or later if invalidation is deferred. */
void rf_unmap(struct rf_txn *txn, u64 address, u64 size, bool skip_sync);
/* Takes effect at once. */
void rf_unmap_coherent(struct rf_txn *txn, u64 address, u64 size);
/* Both take any part of a mapping. */
void rf_sync_for_cpu(struct rf_domain *domain, u64 address, u64 size);
void rf_sync_for_device(struct rf_domain *domain, u64 address, u64 size);

static inline bool rf_needs_sync(const struct rf_domain *domain)
{
	return READ_ONCE(domain->pools) || READ_ONCE(domain->grants);
}

/* An empty buffer still gets an address, and so a page. */
static inline u32 rf_pages_of(u64 address, u64 size)
{
	return (address % PAGE_SIZE + (size ?: 1) + PAGE_SIZE - 1) >> PAGE_SHIFT;
}

static inline struct rf_span rf_span_of(const struct rf_map_request *request,
					const struct rf_segment *segment)
{
	return (struct rf_span) {
		.pfn = segment->phys >> PAGE_SHIFT,
		.pages = rf_pages_of(segment->phys, segment->size),
		.access = request->access,
		.limit = request->dma_mask >> PAGE_SHIFT,
	};
}

/* The address of a segment whose span is mapped at `io_page`, or 0 if that is 0. */
static inline u64 rf_address_in(u64 io_page, const struct rf_segment *segment)
{
	return io_page ? (io_page << PAGE_SHIFT) + segment->phys % PAGE_SIZE : 0;
}

/* A mapping for this span alone. Returns its first I/O page, or 0 with txn->error set. */
u64 rf_map_own(struct rf_txn *txn, const struct rf_span *span);
/* Gives back every mapping and address that no buffer uses, in all domains. */
void rf_reclaim(struct rf_link *link);

#endif
