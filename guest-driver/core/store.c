// SPDX-License-Identifier: GPL-2.0
#include "store.h"

u32 rf_exposure_of(const struct rf_store_use *use, const struct rf_settings *settings)
{
	bool is_wide = use->ops->maps_granules && settings->granule_order;

	return RINGFENCE_EXPOSES_ITSELF | use->exposure | (is_wide ? RINGFENCE_EXPOSES_GRANULE : 0);
}

void rf_store_unmap_in_txn(struct rf_store *store, u64 address, u64 size, bool skip_sync)
{
	struct rf_txn txn = { .domain = store->domain };

	store->ops->unmap(store, &txn, address, size, skip_sync);
	rf_txn_end(&txn);
}

static void unmap_range(struct rf_domain *domain, struct rf_range range)
{
	for (u64 done = 0; done < range.pages; done += RF_MOST_PAGES) {
		struct rf_span span = { .pages = min_t(u64, range.pages - done, RF_MOST_PAGES) };
		struct rf_txn txn = { .domain = domain };

		rf_txn_send(&txn, RINGFENCE_OP_UNMAP, range.first + done, &span);
		rf_txn_end(&txn);
	}
}

/*
 * Takes all of the store's addresses from it and from the device. Where it still had buffers,
 * they are not given out again: page_pool unmaps some pages after its driver has gone.
 */
static void revoke(struct rf_store *store)
{
	bool has_buffers = rf_store_buffers(store);
	struct rf_domain *domain = store->domain;
	struct rf_range range = {};

	while (rf_arena_disown(&store->owner, &range))
		unmap_range(domain, range);
	while (rf_space_disown(&domain->space, &store->owner, has_buffers, &range))
		unmap_range(domain, range);
	synchronize_rcu_expedited();
}

static void free_store(struct rf_store *store)
{
	if (store->ops->stop)
		store->ops->stop(store);
	rf_arena_leave(&store->owner);
	free_percpu(store->buffers);
	kfree(store);
}

static void note_syncs(struct rf_domain *domain)
{
	bool needs_sync = false;

	rf_for_each_store(store, domain)
		needs_sync |= !!store->ops->sync_for_cpu;
	WRITE_ONCE(domain->needs_sync, needs_sync);
	rf_tell_of_syncs(domain);
}

static void reclaim(struct rf_store *store)
{
	rcu_read_lock();
	if (store->ops->reclaim)
		store->ops->reclaim(store);
	rcu_read_unlock();
}

void rf_store_destroy(struct rf_store *store)
{
	struct rf_store **place = &store->domain->stores;

	while (*place != store)
		place = &(*place)->next;
	smp_store_release(place, store->next);
	/* The last unmap may still be under way, and so may a reclaim. */
	synchronize_rcu_expedited();
	if (store->ops->sweep)
		store->ops->sweep(store, false);
	reclaim(store);
	revoke(store);
	/* A late unmap may have queued something before the revocation. */
	reclaim(store);
	note_syncs(store->domain);
	free_store(store);
}

static int create(struct rf_store **made, const struct rf_store *pattern,
		  const struct rf_settings *settings)
{
	struct rf_store *store = kzalloc(pattern->ops->size, GFP_KERNEL);
	struct rf_domain *domain = pattern->domain;
	int error;

	if (!store)
		return -ENOMEM;
	*store = *pattern;
	store->buffers = alloc_percpu(long);
	if (!store->buffers) {
		kfree(store);
		return -ENOMEM;
	}
	rf_arena_join(&domain->arena, &store->owner);
	error = store->ops->start ? store->ops->start(store, settings) : 0;
	if (error) {
		revoke(store);
		free_store(store);
		return error;
	}
	store->next = domain->stores;
	smp_store_release(&domain->stores, store);
	note_syncs(domain);
	*made = store;
	return 0;
}

int rf_store_get(struct rf_store **found, struct rf_domain *domain, const struct rf_store_use *use,
		 const struct rf_settings *settings)
{
	struct rf_store pattern = {
		.ops = use->ops,
		.domain = domain,
		.counters = domain->link->counters,
		.unmap_one = use->ops->unmap_one ?: use->ops->unmap ? rf_store_unmap_in_txn : NULL,
		.exposure = rf_exposure_of(use, settings),
		.shape = use->ops->shape ? use->ops->shape(settings) : 0,
		.is_retired = true,
	};

	rf_for_each_store(store, domain) {
		if (store->ops == pattern.ops && store->exposure == pattern.exposure &&
		    store->shape == pattern.shape) {
			*found = store;
			/* RAM may have come while it was retired. It works without that too. */
			if (store->ops->grow)
				store->ops->grow(store, settings->ram_pages);
			return 0;
		}
	}
	return create(found, &pattern, settings);
}
