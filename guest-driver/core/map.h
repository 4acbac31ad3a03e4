/* SPDX-License-Identifier: GPL-2.0 */
/* The calls that the DMA API comes down to. All of them run under RCU. */
#ifndef RF_MAP_H
#define RF_MAP_H

#include "store.h"

/* Maps all segments or none, in one exit for each RINGFENCE_BATCH_MAX mappings. */
int rf_map(struct rf_domain *domain, const struct rf_map_request *request);
/* By way of rf_map(). */
rf_plain_map rf_map_plain;
/* Gives back every mapping and address that no buffer uses, in all domains. */
void rf_reclaim(struct rf_link *link);
/* Has the host drop the mappings that no buffer uses of these physical pages, in all domains. */
void rf_forget(struct rf_link *link, const struct rf_range *ranges, unsigned int count);

static inline void rf_give_to_store(struct rf_txn *txn, u64 address, u64 size, bool skip_sync)
{
	struct rf_store *store = rf_store_at(txn->domain, address);

	if (!store)
		return;
	this_cpu_add(*store->buffers, -1);
	if (store->ops->unmap)
		store->ops->unmap(store, txn, address, size, skip_sync);
}

/* Takes effect at rf_txn_end(), or later if invalidation is deferred. */
static inline void rf_unmap(struct rf_txn *txn, u64 address, u64 size, bool skip_sync)
{
	rf_count(txn->domain->link, unmaps, 1);
	rf_give_to_store(txn, address, size, skip_sync);
}

/* As rf_unmap() and rf_txn_end(). */
static __always_inline void rf_unmap_one(struct rf_domain *domain, u64 address, u64 size,
					 bool skip_sync)
{
	struct rf_store *store = rf_store_at(domain, address);

	if (unlikely(!store)) {
		rf_count(domain->link, unmaps, 1);
		return;
	}
	this_cpu_add(store->counters->unmaps, 1);
	this_cpu_add(*store->buffers, -1);
	if (store->unmap_one)
		store->unmap_one(store, address, size, skip_sync);
}

static inline void rf_sync_for_cpu(struct rf_domain *domain, u64 address, u64 size)
{
	struct rf_store *store = rf_store_at(domain, address);

	if (store && store->ops->sync_for_cpu)
		store->ops->sync_for_cpu(store, address, size);
}

static inline void rf_sync_for_device(struct rf_domain *domain, u64 address, u64 size)
{
	struct rf_store *store = rf_store_at(domain, address);

	if (store && store->ops->sync_for_device)
		store->ops->sync_for_device(store, address, size);
}

#endif
