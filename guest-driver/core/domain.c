// SPDX-License-Identifier: GPL-2.0
/* A domain's life: creation, upkeep and the end. map.c has the mapping calls. */
#include "allocator.h"
#include "eviction.h"
#include "flush.h"
#include "grants.h"
#include "map_queue.h"
#include "policy.h"
#include "pools.h"

int rf_domain_init(struct rf_domain *domain, struct rf_link *link, u32 id,
		   const struct rf_geometry *geometry)
{
	const struct rf_settings *settings = &link->settings;
	unsigned long flags;
	int error;

	*domain = (struct rf_domain) { .link = link, .id = id };
	rf_space_init(&domain->space, geometry, settings->ram_pages);
	domain->flush_queues = kcalloc(link->nr_lanes, sizeof(*domain->flush_queues), GFP_KERNEL);
	if (!domain->flush_queues || rf_arena_init(&domain->arena, link, &domain->space))
		return -ENOMEM;
	for (unsigned int lane = 0; lane < link->nr_lanes; lane++) {
		domain->flush_queues[lane] = rf_flush_queue_create(domain, lane);
		if (!domain->flush_queues[lane])
			return -ENOMEM;
	}

	error = settings->policy->start ? settings->policy->start(domain) : 0;
	if (!error && geometry->queued_access)
		error = rf_map_queues_create(domain);
	if (error)
		return error;
	domain->allocator = settings->allocator->create(&domain->space, &domain->arena);
	if (!domain->allocator)
		return -ENOMEM;

	spin_lock_irqsave(&link->domains_lock, flags);
	domain->next = link->domains;
	link->domains = domain;
	spin_unlock_irqrestore(&link->domains_lock, flags);
	return 0;
}

static void reclaim_domain(struct rf_domain *domain)
{
	if (domain->cache)
		rf_evict_all(domain->cache);
	if (domain->pools)
		rf_pools_shrink(domain->pools, 0);
	for (unsigned int lane = 0; lane < domain->link->nr_lanes; lane++) {
		struct rf_txn txn = { .domain = domain };

		rf_flush_lane(domain, lane);
		rf_txn_take_lane(&txn, lane);
		domain->allocator->ops->drain(domain->allocator, lane);
		rf_txn_end(&txn);
	}
	if (domain->cache)
		rf_return_borrowed(domain->cache);
}

void rf_reclaim(struct rf_link *link)
{
	unsigned long flags;

	spin_lock_irqsave(&link->domains_lock, flags);
	for (struct rf_domain *domain = link->domains; domain; domain = domain->next)
		reclaim_domain(domain);
	spin_unlock_irqrestore(&link->domains_lock, flags);
}

u32 rf_domain_sweep(struct rf_domain *domain)
{
	if (!domain->cache && !domain->pools)
		return 0;
	if (domain->pools)
		rf_pools_shrink(domain->pools, RF_SWEEPS_PER_IDLE_TIME);
	if (domain->cache && domain->cache->cap)
		rf_evict_aged(domain->cache);
	if (domain->cache)
		rf_return_borrowed(domain->cache);
	return max_t(u32, 1, domain->link->settings.idle_ms / RF_SWEEPS_PER_IDLE_TIME);
}

static void unlist(struct rf_domain *domain)
{
	struct rf_domain **slot = &domain->link->domains;
	unsigned long flags;

	spin_lock_irqsave(&domain->link->domains_lock, flags);
	while (*slot != domain)
		slot = &(*slot)->next;
	*slot = domain->next;
	spin_unlock_irqrestore(&domain->link->domains_lock, flags);
}

void rf_domain_destroy(struct rf_domain *domain)
{
	if (domain->allocator) {
		unlist(domain);
		reclaim_domain(domain);
	}
	rf_map_queues_destroy(domain);
	rf_grants_destroy(domain);
	rf_pools_destroy(domain->pools);
	for (unsigned int lane = 0; domain->flush_queues && lane < domain->link->nr_lanes; lane++)
		rf_flush_queue_destroy(domain->flush_queues[lane]);
	kfree(domain->flush_queues);
	if (domain->allocator)
		domain->allocator->ops->destroy(domain->allocator);
	rf_cache_destroy(domain->cache);
	rf_arena_destroy(&domain->arena);
}
