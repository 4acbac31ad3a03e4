// SPDX-License-Identifier: GPL-2.0
/* A domain's life: creation, upkeep and the end. map.c has the mapping calls. */
#include "allocator.h"
#include "eviction.h"
#include "flush.h"
#include "grants.h"
#include "map_queue.h"
#include "policy.h"
#include "pools.h"

int rf_domain_start(struct rf_domain *domain)
{
	struct rf_link *link = domain->link;
	const struct rf_settings *settings = &link->settings;
	unsigned long flags;
	int error;

	error = settings->policy->start ? settings->policy->start(domain) : 0;
	if (!error && domain->space.geometry.queued_access)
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

int rf_domain_init(struct rf_domain *domain, struct rf_link *link, u32 id,
		   const struct rf_geometry *geometry)
{
	*domain = (struct rf_domain) { .link = link, .id = id };
	rf_space_init(&domain->space, geometry, link->settings.ram_pages);
	domain->flush_queues = kcalloc(link->nr_lanes, sizeof(*domain->flush_queues), GFP_KERNEL);
	if (!domain->flush_queues || rf_arena_init(&domain->arena, link, &domain->space))
		return -ENOMEM;
	for (unsigned int lane = 0; lane < link->nr_lanes; lane++) {
		domain->flush_queues[lane] = rf_flush_queue_create(domain, lane);
		if (!domain->flush_queues[lane])
			return -ENOMEM;
	}
	return rf_domain_start(domain);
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

static void unmap_all_ram(struct rf_domain *domain)
{
	struct rf_span window = { .pages = min_t(u64, BIT_ULL(domain->space.window_shift), ~0U) };
	struct rf_txn txn = { .domain = domain };

	rf_txn_send(&txn, RINGFENCE_OP_UNMAP, domain->direct_page, &window);
	rf_txn_end(&txn);
}

void rf_domain_stop(struct rf_domain *domain)
{
	if (domain->allocator) {
		unlist(domain);
		reclaim_domain(domain);
		domain->allocator->ops->destroy(domain->allocator);
	}
	if (domain->direct_page)
		unmap_all_ram(domain);
	rf_map_queues_destroy(domain);
	rf_grants_destroy(domain);
	rf_pools_destroy(domain->pools);
	rf_cache_destroy(domain->cache);
	rf_space_release(&domain->space);
	domain->direct_page = 0;
	domain->allocator = NULL;
	domain->map_queues = NULL;
	domain->grants = NULL;
	domain->pools = NULL;
	domain->cache = NULL;
}

void rf_domain_destroy(struct rf_domain *domain)
{
	rf_domain_stop(domain);
	for (unsigned int lane = 0; domain->flush_queues && lane < domain->link->nr_lanes; lane++)
		rf_flush_queue_destroy(domain->flush_queues[lane]);
	kfree(domain->flush_queues);
	rf_arena_destroy(&domain->arena);
}
