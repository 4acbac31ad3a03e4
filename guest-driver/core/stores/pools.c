// SPDX-License-Identifier: GPL-2.0
#include "pools.h"
#include "slots.h"
#include "spares.h"

static void pools_reclaim(struct rf_store *store)
{
	rf_pools_shrink(rf_pools_of(store), 0);
}

/* The cap is for what no buffer needs. */
static bool is_over_cap(struct rf_pools *pools)
{
	u32 pages = atomic_read(&pools->pages);

	return pages > pools->cap && pages - pools->cap > rf_pools_busy_pages(pools);
}

static void pools_sweep(struct rf_store *store, bool ages)
{
	struct rf_pools *pools = rf_pools_of(store);

	if (store->is_retired || is_over_cap(pools))
		rf_pools_shrink(pools, 0);
	else if (ages)
		rf_pools_shrink(pools, RF_AGINGS_PER_IDLE_TIME);
	/* The host may have had no room for the spares at first, and a disk's driver may have come. */
	if (store->is_retired || ages || pools->has_disk != store->domain->copies_for_disk)
		rf_spares_keep(pools, store->is_retired ? 0 : pools->cap);
}

static bool pools_sync_received(struct rf_store *store)
{
	return rf_pools_have_writable_chunks(rf_pools_of(store));
}

/* At least a chunk for each direction. */
static u32 pages_of(const struct rf_pools *pools, u64 granules)
{
	return min_t(u64, max_t(u64, granules << pools->granule_order, 2 * RF_CHUNK_PAGES),
		     RF_MAX_CHUNKS * RF_CHUNK_PAGES);
}

static void pools_tune(struct rf_store *store, const struct rf_store_use *use,
		       const struct rf_settings *settings)
{
	struct rf_pools *pools = rf_pools_of(store);

	if (!use)
		return;
	WRITE_ONCE(pools->cap, pages_of(pools, settings->cache_granules));
	WRITE_ONCE(pools->most, pages_of(pools, settings->most_granules));
	rf_spares_keep(pools, pools->cap);
}

static int pools_start(struct rf_store *store, const struct rf_settings *settings)
{
	struct rf_pools *pools = rf_pools_of(store);

	pools->granule_order = settings->granule_order;
	spin_lock_init(&pools->spares_lock);
	pools->chunks = kvcalloc(RF_MAX_CHUNKS, sizeof(*pools->chunks), GFP_KERNEL);
	pools->lanes = kvcalloc(store->domain->link->nr_lanes, sizeof(*pools->lanes), GFP_KERNEL);
	return pools->chunks && pools->lanes ? 0 : -ENOMEM;
}

static void pools_stop(struct rf_store *store)
{
	struct rf_pools *pools = rf_pools_of(store);

	if (pools->chunks && pools->lanes)
		rf_pools_empty(pools);
	kvfree(pools->chunks);
	kvfree(pools->lanes);
}

const struct rf_store_ops rf_pools = {
	.size = sizeof(struct rf_pools),
	.shape = rf_granule_shape,
	.start = pools_start,
	.tune = pools_tune,
	.sweep = pools_sweep,
	.syncs_received = pools_sync_received,
	.stop = pools_stop,
	.unmap = rf_copy_unmap,
	.unmap_one = rf_copy_unmap_one,
	.sync_for_cpu = rf_copy_for_cpu,
	.sync_for_device = rf_copy_for_device,
	.reclaim = pools_reclaim,
};
