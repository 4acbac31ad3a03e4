// SPDX-License-Identifier: GPL-2.0
/* All RAM is mapped once, in a window. A device that cannot reach it is served from a cache. */
#include "../cache.h"
#include "../policy.h"

static int direct_map_start(struct rf_domain *domain)
{
	struct rf_span all = { .access = VIRTIO_IOMMU_MAP_F_READ | VIRTIO_IOMMU_MAP_F_WRITE };
	struct rf_txn txn = { .domain = domain };

	domain->direct_page = rf_space_claim(&domain->space, 1, RF_WINDOW_DIRECT);
	if (domain->direct_page) {
		rf_txn_send(&txn, RINGFENCE_OP_MAP_RAM, domain->direct_page, &all);
		rf_txn_end(&txn);
	}
	return txn.error ?: rf_cache_create(domain, domain->link->settings.cache_granules, false);
}

static u64 direct_map_map(struct rf_txn *txn, const struct rf_span *span)
{
	return rf_space_identity(&txn->domain->space, txn->domain->direct_page, 0, span) ?:
	       rf_cache_map(txn, span);
}

const struct rf_policy rf_direct_map = {
	.name = "direct-map",
	.id = RINGFENCE_POLICY_DIRECT_MAP,
	.start = direct_map_start,
	.map = direct_map_map,
};
