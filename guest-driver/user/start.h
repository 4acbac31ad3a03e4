/* SPDX-License-Identifier: GPL-2.0 */
/* What the kernel files do with a domain, for programs that expect no start or switch to fail. */
#ifndef RF_START_H
#define RF_START_H

#include "../core/catalog.h"
#include "../core/map.h"
#include "../core/setup.h"

static inline struct rf_settings adopt_policy(struct rf_domain *domain,
					      const struct ringfence_policy *policy)
{
	struct rf_settings settings;

	check(!rf_settings_read(&settings, policy) && !rf_domain_prepare(domain, &settings));
	rf_domain_adopt(domain, &settings);
	return settings;
}

/* As the kernel's dma_map_page() does it, if the request could be one of those. */
static inline int map_as_kernel(struct rf_domain *domain, const struct rf_map_request *request)
{
	const struct rf_setup *setup = smp_load_acquire(&domain->setup);
	struct rf_segment *segment = request->segments;

	if (request->count > 1 || request->coherent || request->is_list || request->never_syncs ||
	    request->align_mask || !setup)
		return rf_map(domain, request);
	segment->address = setup->map_plain(setup->stores, segment->phys, segment->size,
					    request->access, request->dma_mask, request->traits);
	return segment->address ? 0 : -ENOMEM;
}

static inline void start_domain(struct rf_domain *domain, struct rf_link *link, unsigned int lanes,
				const struct rf_geometry *geometry,
				const struct ringfence_policy *policy)
{
	struct rf_settings settings;

	check(!rf_link_init(link, lanes) && !rf_settings_read(&settings, policy));
	check(!rf_domain_init(domain, link, 1, geometry, &settings));
	adopt_policy(domain, policy);
}

#endif
