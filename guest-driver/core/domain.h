/* SPDX-License-Identifier: GPL-2.0 */
/* One I/O address space, and the calls that the DMA API comes down to. */
#ifndef RF_DOMAIN_H
#define RF_DOMAIN_H

#include "arena.h"

struct rf_txn;

struct rf_domain {
	struct rf_link *link;
	struct rf_domain *next;
	u32 id;
	/* The window that holds all RAM, or 0. */
	u64 direct_page;
	struct rf_cache *cache;
	struct rf_allocator *allocator;
	struct rf_flush_queue **flush_queues;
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
	/* Bypass the policy: for coherent memory, which is mapped exactly while it is allocated. */
	bool own_mapping;
};

/* The host must know domain `id` already. On failure, call rf_domain_destroy(). */
int rf_domain_init(struct rf_domain *domain, struct rf_link *link, u32 id,
		   const struct rf_geometry *geometry);
void rf_domain_destroy(struct rf_domain *domain);
/* Ages and evicts cached pages. Returns the milliseconds until the next call, or 0 for none. */
u32 rf_domain_sweep(struct rf_domain *domain);

/* Maps all segments or none, in one exit for each RINGFENCE_BATCH_MAX mappings. */
int rf_map(struct rf_domain *domain, const struct rf_map_request *request);
/* Takes effect at rf_txn_end(), or later if invalidation is deferred. */
void rf_unmap(struct rf_txn *txn, u64 address, u64 size);
/* A mapping for this span alone. Returns its first I/O page, or 0 with txn->error set. */
u64 rf_map_own(struct rf_txn *txn, const struct rf_span *span);
/* Gives back every mapping and address that no buffer uses, in all domains. */
void rf_reclaim(struct rf_link *link);

#endif
