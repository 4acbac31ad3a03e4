// SPDX-License-Identifier: GPL-2.0
/*
 * As bounce, but without the copy for the two kinds of memory that a NIC gets again and again: the
 * pages of a bulk TCP sender, and receive pages that the driver recycles. Either is unmapped before
 * it gets another owner.
 */
#include "bounce.h"
#include "../catalog.h"
#include "../map.h"
#include "../stores/coherent.h"
#include "../stores/pools.h"
#include "../stores/recycled.h"
#include "../stores/sockets.h"

static bool may_go_in_place(const struct rf_map_request *request, const struct rf_segment *segment)
{
	u32 kind = rf_kind_of(request->traits, request->access, segment->phys, request->is_list);

	return kind & rf_recycled_kinds(request->traits) && !request->never_syncs;
}

static u64 map(struct rf_store *const *stores, struct rf_txn *txn,
	       const struct rf_map_request *request, const struct rf_segment *segment)
{
	/* At the host's limits a copy may still fit, because it needs no mapping of its own. */
	if (txn->is_retry || !may_go_in_place(request, segment) ||
	    !rf_recycled_pay(stores[RF_ROLE_RECYCLED]))
		return rf_bounce_map(stores, txn, request, segment);
	rf_clear_if_fresh(txn, segment);
	return rf_own_map(stores[RF_ROLE_RECYCLED], txn, request, segment);
}

/* This is a separate function, so that a packet that is sent needs no stack. */
static noinline u64 map_received(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
				 u64 dma_mask, u32 traits)
{
	if (rf_recycled_can_pay(stores[RF_ROLE_RECYCLED]))
		return rf_map_plain(stores, phys, size, access, dma_mask, traits);
	rf_recycled_note_copy(stores[RF_ROLE_RECYCLED]);
	return rf_bounce_map_plain(stores, phys, size, access, dma_mask, traits);
}

static u64 map_plain(struct rf_store *const *stores, u64 phys, u64 size, u32 access, u64 dma_mask,
		     u32 traits)
{
	u64 address = 0;

	if (access == VIRTIO_IOMMU_MAP_F_READ)
		address = rf_sockets_map(stores[RF_ROLE_SOCKETS], phys, size, dma_mask);
	else if (traits & RF_SKIPS_SYNC && rf_recycled_kinds(traits))
		return map_received(stores, phys, size, access, dma_mask, traits);
	return address ?: rf_bounce_map_plain(stores, phys, size, access, dma_mask, traits);
}

const struct rf_policy rf_policy_recycle = {
	.name = "recycle",
	.id = RINGFENCE_POLICY_RECYCLE,
	.is_strict = true,
	.stores = {
		[RF_ROLE_COHERENT] = { &rf_coherent },
		[RF_ROLE_POOLS] = { &rf_pools },
		[RF_ROLE_IN_PLACE] = { &rf_own, RINGFENCE_EXPOSES_UNCOPIED },
		[RF_ROLE_SOCKETS] = { &rf_sockets, RINGFENCE_EXPOSES_READS },
		[RF_ROLE_RECYCLED] = { &rf_recycled, RF_EXPOSES_PAGES },
	},
	.map = map,
	.map_plain = map_plain,
};
