// SPDX-License-Identifier: GPL-2.0
/*
 * The device gets a copy of each buffer, except where a copy could go stale: some drivers share
 * memory with their device and never sync. Such a buffer is mapped in place, and unmapped strictly.
 */
#include "../catalog.h"
#include "../map.h"
#include "../stores/coherent.h"
#include "../stores/own.h"
#include "../stores/pools.h"

enum { POOLS, IN_PLACE };

/* RDMA's registrations and AF_XDP's frames, which a process reads and writes as it likes. */
static bool is_shared(const struct rf_map_request *request, const struct rf_segment *segment)
{
	return request->never_syncs ||
	       (request->access == RF_BOTH_WAYS && rf_is_pinned(segment->phys));
}

/* Only these can go in place without showing the device a neighbour. */
static bool is_whole_pages(u64 phys, u64 size)
{
	return size && !((phys | size) % PAGE_SIZE);
}

/* Packets and page_pool's pages. */
static bool is_for_a_nic(bool skip_sync, bool is_list)
{
	return rf_in_interrupt() || (skip_sync && !is_list);
}

/*
 * Those and a disk's transfers, which their drivers hand over by the rules. Other whole pages may
 * be firmware's own memory, or paged on demand.
 */
static bool changes_hands(const struct rf_map_request *request, const struct rf_segment *segment)
{
	return is_for_a_nic(request->skip_sync, request->is_list) ||
	       (request->for_storage && segment->size <= RF_QUICK_BYTES);
}

static u64 map_in_place(struct rf_store *const *stores, struct rf_txn *txn,
			const struct rf_map_request *request, const struct rf_segment *segment)
{
	rf_count(txn->domain->link, in_place, 1);
	return rf_own_map(stores[IN_PLACE], txn, request, segment);
}

static u64 bounce_map(struct rf_store *const *stores, struct rf_txn *txn,
		      const struct rf_map_request *request, const struct rf_segment *segment)
{
	bool may_go_in_place = is_whole_pages(segment->phys, segment->size);
	u64 address;

	if (is_shared(request, segment) || (may_go_in_place && !changes_hands(request, segment)))
		return map_in_place(stores, txn, request, segment);

	/* A copy gives the lane back, so earlier segments that go in place cannot wait on it. */
	if (txn->lane)
		rf_txn_commit(txn);
	if (txn->error)
		return 0;
	address = rf_copy_map(stores[POOLS], txn, request, segment, may_go_in_place);
	if (address || !may_go_in_place || txn->error != -ENOMEM)
		return address;
	txn->error = 0;
	return map_in_place(stores, txn, request, segment);
}

static u64 bounce_map_plain(struct rf_store *const *stores, u64 phys, u64 size, u32 access,
			    u64 dma_mask, bool skip_sync)
{
	if (access == RF_BOTH_WAYS || (is_whole_pages(phys, size) && !is_for_a_nic(skip_sync, false)))
		return rf_map_plain(stores, phys, size, access, dma_mask, skip_sync);
	return rf_copy_map_plain(stores, phys, size, access, dma_mask, skip_sync);
}

const struct rf_policy rf_policy_bounce = {
	.name = "bounce",
	.id = RINGFENCE_POLICY_BOUNCE,
	.is_strict = true,
	.coherent = { &rf_coherent },
	.stores = { [POOLS] = { &rf_pools }, [IN_PLACE] = { &rf_own } },
	.map = bounce_map,
	.map_plain = bounce_map_plain,
};
