// SPDX-License-Identifier: GPL-2.0
/*
 * The device gets a copy of each buffer that ../drivers.c knows to be safe to copy. Any other is
 * mapped in place and unmapped strictly, which is right for every driver. The choice does not
 * depend on the load, or a driver's fault would come and go.
 */
#include "bounce.h"
#include "../catalog.h"
#include "../map.h"
#include "../stores/coherent.h"
#include "../stores/own.h"
#include "../stores/pools.h"

/* RDMA's registrations and AF_XDP's frames, which a process reads and writes as it likes. */
static bool is_shared(const struct rf_map_request *request, const struct rf_segment *segment)
{
	return request->never_syncs ||
	       (request->access == RF_BOTH_WAYS && rf_is_pinned(segment->phys));
}

static u64 map_in_place(struct rf_store *const *stores, struct rf_txn *txn,
			const struct rf_map_request *request, const struct rf_segment *segment)
{
	rf_count(txn->domain->link, in_place, 1);
	this_cpu_add(*txn->domain->maps_in_place, 1);
	return rf_own_map(stores[RF_ROLE_IN_PLACE], txn, request, segment);
}

static u64 map_copy(struct rf_store *const *stores, struct rf_txn *txn,
		    const struct rf_map_request *request, const struct rf_segment *segment,
		    bool starts_empty)
{
	/* A copy gives the lane back, so earlier segments that go in place cannot wait on it. */
	if (txn->lane)
		rf_txn_commit(txn);
	if (txn->error)
		return 0;
	return rf_copy_map(stores[RF_ROLE_POOLS], txn, request, segment,
			   request->traits | (starts_empty ? RF_STARTS_EMPTY : 0));
}

void rf_clear_if_fresh(struct rf_txn *txn, const struct rf_segment *segment)
{
	if (!rf_is_fresh(segment->phys))
		return;
	memset(phys_to_virt(segment->phys), 0, segment->size);
	rf_count(txn->domain->link, bytes_copied, segment->size);
}

static u64 map(struct rf_store *const *stores, struct rf_txn *txn,
	       const struct rf_map_request *request, const struct rf_segment *segment,
	       bool copies_all)
{
	u32 kind, known_safe;

	if (is_shared(request, segment))
		return map_in_place(stores, txn, request, segment);
	kind = rf_kind_of(request->traits, request->access, segment->phys, request->is_list);
	known_safe = kind & rf_copied_kinds(request->traits);
	/* Even a copy that starts empty gets the page's bytes, when XDP's pool syncs all of it. */
	if (kind & RF_RECYCLED_KINDS && known_safe != RINGFENCE_KIND_RECEIVE_PAGES)
		rf_clear_if_fresh(txn, segment);
	if (known_safe || copies_all)
		return map_copy(stores, txn, request, segment, known_safe & RF_RECEIVE_KINDS);
	return map_in_place(stores, txn, request, segment);
}

u64 rf_bounce_map(struct rf_store *const *stores, struct rf_txn *txn,
		  const struct rf_map_request *request, const struct rf_segment *segment)
{
	return map(stores, txn, request, segment, false);
}

static u64 map_copying_all(struct rf_store *const *stores, struct rf_txn *txn,
			   const struct rf_map_request *request, const struct rf_segment *segment)
{
	return map(stores, txn, request, segment, true);
}

static __always_inline bool needs_placing(u32 traits, u64 size)
{
	return unlikely(traits & (RF_NEEDS_OFFSET | RF_READS_PADDING)) &&
	       (traits & RF_NEEDS_OFFSET || size < RF_PADDED_BYTES);
}

static __always_inline u64 map_received(struct rf_store *const *stores, u64 phys, u64 size,
					u32 access, u64 dma_mask, u32 traits)
{
	/* XDP's pages have to be cleared, and so go the long way. */
	if (unlikely(!(traits & rf_nic_kind(traits, access, phys) & ~RINGFENCE_KIND_XDP_PAGES)))
		return rf_map_plain(stores, phys, size, access, dma_mask, traits);
	if (access == VIRTIO_IOMMU_MAP_F_WRITE)
		return rf_copy_map_received(stores, phys, size, access, dma_mask, traits);
	return rf_copy_map_plain(stores, phys, size, access, dma_mask, traits | RF_STARTS_EMPTY);
}

/* This is a separate function, so that the other directions need no stack. */
static noinline u64 map_both_ways(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
				  u64 dma_mask, u32 traits)
{
	return map_received(stores, phys, size, RF_BOTH_WAYS, dma_mask, traits);
}

/* The short way is for a NIC's packets. */
u64 rf_bounce_map_plain(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
			u64 dma_mask, u32 traits)
{
	if (access == VIRTIO_IOMMU_MAP_F_WRITE)
		return map_received(stores, phys, size, access, dma_mask, traits);
	if (access != VIRTIO_IOMMU_MAP_F_READ)
		return map_both_ways(stores, phys, size, access, dma_mask, traits);
	if (likely(traits & rf_nic_kind(traits, access, phys) && !needs_placing(traits, size)))
		return rf_copy_map_sent(stores, phys, size, access, dma_mask, traits);
	return rf_map_plain(stores, phys, size, access, dma_mask, traits);
}

static u64 map_plain_copying_all(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
				 u64 dma_mask, u32 traits)
{
	if (access != RF_BOTH_WAYS && !(traits & ~RF_SKIPS_SYNC))
		return rf_copy_map_plain(stores, phys, size, access, dma_mask, traits);
	return rf_bounce_map_plain(stores, phys, size, access, dma_mask, traits);
}

/* With copy=all, the operator vouches for the driver. It then gets what swiotlb would give it. */
static const struct rf_policy copying_all = {
	.name = "bounce",
	.id = RINGFENCE_POLICY_BOUNCE,
	.is_strict = true,
	.stores = {
		[RF_ROLE_COHERENT] = { &rf_coherent },
		[RF_ROLE_POOLS] = { &rf_pools },
		[RF_ROLE_IN_PLACE] = { &rf_own },
	},
	.map = map_copying_all,
	.map_plain = map_plain_copying_all,
};

const struct rf_policy rf_policy_bounce = {
	.name = "bounce",
	.id = RINGFENCE_POLICY_BOUNCE,
	.is_strict = true,
	.stores = {
		[RF_ROLE_COHERENT] = { &rf_coherent },
		[RF_ROLE_POOLS] = { &rf_pools },
		[RF_ROLE_IN_PLACE] = { &rf_own, RINGFENCE_EXPOSES_UNCOPIED },
	},
	.map = rf_bounce_map,
	.map_plain = rf_bounce_map_plain,
	.copying_all = &copying_all,
};
