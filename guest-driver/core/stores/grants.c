// SPDX-License-Identifier: GPL-2.0
#include "grants.h"

#define ENTRIES_PER_PAGE (PAGE_SIZE / sizeof(struct ringfence_grant))
/* The arena never gives out the first of them. */
#define WITHHELD_PAGES 64
#define LASTING_FLAGS (RINGFENCE_GRANT_F_READ | RINGFENCE_GRANT_F_WRITE | \
		       RINGFENCE_GRANT_F_REUSABLE | RINGFENCE_GRANT_F_CONTINUES)

#define for_each_page_of(page, grants, address, size) \
	for (u64 page = (address) >> PAGE_SHIFT; \
	     page << PAGE_SHIFT < (address) + (size) && page < (grants)->count; page++)

static struct rf_grants *self(struct rf_store *store)
{
	return container_of(store, struct rf_grants, store);
}

static u64 *state_of(struct rf_grants *grants, u64 page)
{
	return rf_host_long(grants->table[page].state);
}

static struct rf_extent part_in(u64 page, u64 address, u64 size)
{
	u64 base = page << PAGE_SHIFT;

	return (struct rf_extent) {
		.start = max_t(u64, address, base) - base,
		.end = min_t(u64, address + size, base + PAGE_SIZE) - base,
	};
}

static u64 granting(struct rf_extent bytes)
{
	return (u64)bytes.start << RINGFENCE_GRANT_START_SHIFT |
	       (u64)bytes.end << RINGFENCE_GRANT_END_SHIFT |
	       (u64)bytes.start << RINGFENCE_GRANT_UNUSED_SHIFT;
}

u64 rf_grant(struct rf_store *store, struct rf_txn *txn, const struct rf_map_request *request,
	     const struct rf_segment *segment)
{
	struct rf_grants *grants = self(store);
	struct rf_span span = rf_span_of(request, segment);
	u64 io_page, address, flags;

	span.limit = min_t(u64, span.limit, READ_ONCE(grants->usable) - 1);
	io_page = rf_allocator_alloc(grants->allocator, rf_txn_lane(txn)->index, &span);
	if (!io_page) {
		rf_note_lack(txn->domain, RF_LACKS_ROOM);
		txn->error = -ENOMEM;
		return 0;
	}
	address = rf_address_in(io_page, segment);
	flags = (span.access & VIRTIO_IOMMU_MAP_F_READ ? RINGFENCE_GRANT_F_READ : 0) |
		(span.access & VIRTIO_IOMMU_MAP_F_WRITE ? RINGFENCE_GRANT_F_WRITE : 0) |
		(request->coherent ? RINGFENCE_GRANT_F_REUSABLE : 0);

	for (u32 i = 0; i < span.pages; i++) {
		struct rf_extent bytes = part_in(io_page + i, address, segment->size);

		grants->extents[io_page + i] = bytes;
		WRITE_ONCE(*rf_host_long(grants->table[io_page + i].phys),
			   (span.pfn + i) << PAGE_SHIFT);
		smp_store_release(state_of(grants, io_page + i),
				  flags | (i + 1 < span.pages ? RINGFENCE_GRANT_F_CONTINUES : 0) |
				  (request->traits & RF_SKIPS_SYNC ? 0 : granting(bytes)));
	}
	rf_count(txn->domain->link, pages_mapped, span.pages);
	return rf_store_hold(store, address);
}

/* The host checks only rings and buffers that lie in one piece. */
static u64 grant_coherent(struct rf_store *store, struct rf_txn *txn,
			  const struct rf_map_request *request, const struct rf_segment *segment)
{
	if (!request->is_scattered)
		return rf_grant(store, txn, request, segment);
	rf_note_lack(txn->domain, RF_LACKS_MEMORY);
	txn->error = -ENOMEM;
	return 0;
}

/* Returns when the device has let go of the pages. */
static bool recall(struct rf_txn *txn, u64 io_page, u32 pages)
{
	struct rf_span span = { .pages = pages };

	return rf_txn_send(txn, RINGFENCE_OP_REVOKE, io_page, &span);
}

static void end_grant(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size,
		      bool skip_sync)
{
	u32 pages = rf_pages_of(address, size);
	u64 io_page = address >> PAGE_SHIFT;
	struct rf_grants *grants = self(store);
	u64 flags = 0;

	if (WARN_ONCE(io_page + pages > grants->count || !READ_ONCE(*state_of(grants, io_page)),
		      "ringfence: unmap of an address that is not mapped\n"))
		return;
	for (u64 page = io_page; page < io_page + pages; page++) {
		flags |= xchg(state_of(grants, page), 0);
		grants->extents[page] = (struct rf_extent) {};
	}
	if (flags & RINGFENCE_GRANT_F_POSTED && !recall(txn, io_page, pages))
		return;
	rf_allocator_free(grants->allocator, rf_txn_lane(txn)->index, io_page, pages);
	rf_count(txn->domain->link, pages_unmapped, pages);
}

/* Ends the grants that these bytes touch. Their addresses stay the buffer's. */
static void suspend_grants(struct rf_store *store, u64 address, u64 size)
{
	struct rf_txn txn = { .domain = store->domain };
	struct rf_grants *grants = self(store);

	for_each_page_of(page, grants, address, size) {
		struct rf_extent bytes = part_in(page, address, size);
		u64 *state = state_of(grants, page), old = READ_ONCE(*state);

		if (old & RINGFENCE_GRANT_F_REUSABLE ||
		    bytes.end <= (u16)(old >> RINGFENCE_GRANT_START_SHIFT) ||
		    bytes.start >= (u16)(old >> RINGFENCE_GRANT_END_SHIFT))
			continue;
		if (xchg(state, old & LASTING_FLAGS) & RINGFENCE_GRANT_F_POSTED)
			recall(&txn, page, 1);
	}
	rf_txn_end(&txn);
}

/* Grants these bytes afresh, in place of what their pages had. */
static void renew_grants(struct rf_store *store, u64 address, u64 size)
{
	struct rf_grants *grants = self(store);

	for_each_page_of(page, grants, address, size) {
		struct rf_extent bytes = part_in(page, address, size);
		struct rf_extent mapped = grants->extents[page];
		u64 *state = state_of(grants, page), old;

		bytes.start = max_t(u16, bytes.start, mapped.start);
		bytes.end = min_t(u16, bytes.end, mapped.end);
		/* What the device has now stays as it is, so that it is still used only once. */
		do
			old = READ_ONCE(*state);
		while (!(old & (RINGFENCE_GRANT_F_REUSABLE | RINGFENCE_GRANT_F_POSTED)) &&
		       bytes.start < bytes.end &&
		       cmpxchg(state, old, (old & LASTING_FLAGS) | granting(bytes)) != old);
	}
}

static void grants_reclaim(struct rf_store *store)
{
	rf_flush_and_drain(store->domain, self(store)->allocator);
}

static u64 entries_for(u64 pages)
{
	return min_t(u64, RINGFENCE_GRANTS_MAX, WITHHELD_PAGES + pages);
}

static void grants_tune(struct rf_store *store, const struct rf_store_use *use,
			const struct rf_settings *settings)
{
	if (use)
		WRITE_ONCE(self(store)->usable,
			   min_t(u64, self(store)->count, entries_for(settings->most_granules)));
}

static int share_table(struct rf_store *store)
{
	struct rf_txn txn = { .domain = store->domain };
	struct rf_grants *grants = self(store);

	for (u64 at = 0; at < grants->count && rf_txn_reserve(&txn); at += ENTRIES_PER_PAGE) {
		struct rf_span page = { .pfn = rf_pfn_of(&grants->table[at]), .pages = 1 };

		rf_txn_add(&txn, RINGFENCE_OP_GRANT_TABLE, 0, &page, NULL);
	}
	rf_txn_commit(&txn);
	rf_txn_end(&txn);
	return txn.error;
}

/* The table cannot grow under running NICs, so it has an entry for each page of RAM. */
static int grants_start(struct rf_store *store, const struct rf_settings *settings)
{
	struct rf_grants *grants = self(store);

	WRITE_ONCE(store->domain->syncs_reposts, true);
	grants->count = entries_for(settings->ram_pages);
	grants->allocator = settings->allocator->create(&store->owner);
	grants->table = vzalloc(ALIGN(grants->count, ENTRIES_PER_PAGE) * sizeof(*grants->table));
	grants->extents = kvcalloc(grants->count, sizeof(*grants->extents), GFP_KERNEL);
	return grants->allocator && grants->table && grants->extents ? share_table(store) : -ENOMEM;
}

static void grants_stop(struct rf_store *store)
{
	struct rf_txn txn = { .domain = store->domain };
	struct rf_grants *grants = self(store);
	struct rf_span none = {};

	rf_txn_send(&txn, RINGFENCE_OP_GRANT_TABLE, 0, &none);
	rf_txn_end(&txn);
	/* Pages that the host may still write are not given to anyone else. */
	if (!txn.error)
		vfree(grants->table);
	kvfree(grants->extents);
	rf_allocator_destroy(grants->allocator);
}

const struct rf_store_ops rf_grants = {
	.size = sizeof(struct rf_grants),
	.start = grants_start,
	.tune = grants_tune,
	.wake = share_table,
	.stop = grants_stop,
	.map = grant_coherent,
	.unmap = end_grant,
	.sync_for_cpu = suspend_grants,
	.sync_for_device = renew_grants,
	.reclaim = grants_reclaim,
};
