/* SPDX-License-Identifier: GPL-2.0 */
/* A domain's start and its change of policy, for programs that expect neither to fail. */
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

static inline void start_domain(struct rf_domain *domain, struct rf_link *link, unsigned int lanes,
				const struct rf_geometry *geometry,
				const struct ringfence_policy *policy)
{
	check(!rf_link_init(link, lanes));
	check(!rf_domain_init(domain, link, 1, geometry, policy->ram_end >> PAGE_SHIFT));
	adopt_policy(domain, policy);
}

#endif
