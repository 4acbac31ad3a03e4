// SPDX-License-Identifier: GPL-2.0
#include "sockets.h"

#define PAGES (1U << RF_SOCKET_PAGE_ORDER)
/* The table stays at most half full, so that a new page mostly finds its place vacant. */
#define PLACES_PER_MAPPED_PAGE 4
#define MOST_PLACES 16384
#define ALLOCATION_TRIES 4
/* A socket looks at so many lent pages for one that has come back. */
#define LOOKS 8
/* The mapped pages get half of the cap, and at most this part of RAM. */
#define RAM_SHARE 16

static struct rf_sockets *self(struct rf_store *store)
{
	return container_of(store, struct rf_sockets, store);
}

/* Another lane may be trying to take the page's place. */
static u64 pfn_of(const struct rf_socket_page *page)
{
	return READ_ONCE(page->pfn);
}

static void enqueue(struct rf_socket_lane *lane, struct rf_socket_page *page)
{
	page->next = NULL;
	*lane->end = page;
	lane->end = &page->next;
	lane->nr_lent++;
}

static struct rf_socket_page *dequeue(struct rf_socket_lane *lane)
{
	struct rf_socket_page *page = lane->lent;

	lane->lent = page->next;
	if (!--lane->nr_lent)
		lane->end = &lane->lent;
	return page;
}

static bool tell_host(struct rf_sockets *sockets, struct rf_txn *txn, u8 type, u64 pfn)
{
	struct rf_span span = { .pages = PAGES };

	if (type == RINGFENCE_OP_MAP)
		span = (struct rf_span) { pfn, PAGES, VIRTIO_IOMMU_MAP_F_READ };
	return rf_txn_send(txn, type, (sockets->base >> PAGE_SHIFT) + pfn, &span);
}

/* Does nothing while a driver has a buffer in the page. */
static void unmap_page(struct rf_sockets *sockets, struct rf_txn *txn, struct rf_socket_page *page)
{
	int none = 0;

	if (!atomic_try_cmpxchg(&page->buffers, &none, -1))
		return;
	if (!tell_host(sockets, txn, RINGFENCE_OP_UNMAP, pfn_of(page))) {
		/* A page that the device may still reach is never given to anyone else. */
		rf_socket_pages_get(pfn_of(page));
		return;
	}
	WRITE_ONCE(page->is_mapped, false);
	atomic_add(-1, &sockets->nr_mapped);
	rf_count(txn->domain->link, pages_unmapped, PAGES);
}

/* The page must not be mapped. A socket that still has it keeps it, as an ordinary page. */
static void release(struct rf_sockets *sockets, struct rf_socket_page *page)
{
	u64 pfn = pfn_of(page);

	smp_store_release(&page->pfn, 0);
	atomic_add(-1, &sockets->nr_pages);
	rf_socket_pages_disown(pfn);
}

/* A page that is not mapped yet, or NULL. */
static noinline struct rf_socket_page *allocate(struct rf_sockets *sockets)
{
	struct rf_socket_page *page = NULL;
	unsigned int nr_unfit = 0;
	u64 unfit[ALLOCATION_TRIES];

	if (atomic_read(&sockets->nr_pages) >= 2 * READ_ONCE(sockets->most))
		return NULL;
	/* The unfit ones are kept meanwhile, or the allocator would give them again. */
	while (!page && nr_unfit < ALLOCATION_TRIES) {
		u64 pfn = rf_socket_pages_alloc(RF_SOCKET_PAGE_ORDER);

		if (!pfn)
			break;
		page = &sockets->pages[pfn / PAGES & sockets->place_mask];
		if (pfn + PAGES > sockets->store.domain->space.window_pages ||
		    cmpxchg(&page->pfn, 0, pfn)) {
			unfit[nr_unfit++] = pfn;
			page = NULL;
		}
	}
	while (nr_unfit)
		rf_socket_pages_disown(unfit[--nr_unfit]);
	if (page)
		atomic_add(1, &sockets->nr_pages);
	return page;
}

static noinline struct rf_socket_page *grow(struct rf_sockets *sockets, struct rf_txn *txn)
{
	struct rf_socket_page *page = NULL;

	if (atomic_add_return(1, &sockets->nr_mapped) <= READ_ONCE(sockets->most) &&
	    !READ_ONCE(sockets->is_refused))
		page = allocate(sockets);
	if (page && tell_host(sockets, txn, RINGFENCE_OP_MAP, pfn_of(page))) {
		WRITE_ONCE(page->is_mapped, true);
		atomic_set_release(&page->buffers, 0);
		rf_count(txn->domain->link, pages_mapped, PAGES);
		return page;
	}
	if (page) {
		WRITE_ONCE(sockets->is_refused, true);
		release(sockets, page);
	}
	atomic_add(-1, &sockets->nr_mapped);
	return NULL;
}

/* For a page that no socket and no packet has any more. */
static void take_back(struct rf_sockets *sockets, struct rf_socket_lane *lane,
		      struct rf_socket_page *page)
{
	/* Its bytes have gone another way, or nowhere. */
	if (!READ_ONCE(page->was_sent) && rf_sockets_is_proven(sockets, page->ticket))
		WRITE_ONCE(sockets->proofs[page->ticket % RF_PROOFS], 0);
	if (!page->is_mapped)
		return release(sockets, page);
	page->age = 0;
	page->next = lane->free;
	lane->free = page;
}

static void collect(struct rf_sockets *sockets, struct rf_socket_lane *lane)
{
	for (unsigned int looks = 0; lane->lent && looks < LOOKS; looks++) {
		if (rf_socket_pages_are_unused(pfn_of(lane->lent)))
			take_back(sockets, lane, dequeue(lane));
		else if (!lane->free && lane->nr_lent > looks)
			enqueue(lane, dequeue(lane));
		else
			break;
	}
}

bool rf_sockets_have_room(struct rf_sockets *sockets)
{
	u32 most = READ_ONCE(sockets->most);

	return !READ_ONCE(sockets->is_refused) && atomic_read(&sockets->nr_pages) < 2 * most;
}

u64 rf_sockets_lend(struct rf_sockets *sockets, u32 ticket, const void *route)
{
	struct rf_txn txn = { .domain = sockets->store.domain };
	struct rf_socket_lane *lane = &sockets->lanes[rf_txn_lane(&txn)->index];
	struct rf_socket_page *page = NULL;
	u64 pfn = 0;

	while (!ticket)
		ticket = atomic_add_return(1, &sockets->last_ticket);
	collect(sockets, lane);
	if (rf_sockets_is_proven(sockets, ticket)) {
		page = lane->free;
		if (page)
			lane->free = page->next;
		else
			page = grow(sockets, &txn);
	}
	/* At the cap, a socket keeps its ticket by way of pages that are not mapped. */
	page = page ?: allocate(sockets);
	if (page) {
		smp_store_release(&page->ticket, ticket);
		WRITE_ONCE(page->was_sent, false);
		smp_store_release(&page->route, route);
		page->age = 0;
		enqueue(lane, page);
		pfn = pfn_of(page);
		rf_socket_pages_get(pfn);
	}
	rf_txn_end(&txn);
	return pfn;
}

/* Whether the page has been idle for `age` agings. If not, `ages` makes it older. */
static bool is_as_old(struct rf_socket_page *page, unsigned int age, bool ages)
{
	if (page->age >= age)
		return true;
	page->age += ages;
	return false;
}

/*
 * An idle socket keeps its last page, but not the mapping. While memory is plentiful, that page
 * leaves the store, so that idle sockets do not keep busy ones out.
 */
static void let_idle(struct rf_sockets *sockets, struct rf_txn *txn, struct rf_socket_lane *lane,
		     struct rf_socket_page *page)
{
	unmap_page(sockets, txn, page);
	if (!page->is_mapped && rf_has_plenty_of_memory())
		release(sockets, page);
	else
		enqueue(lane, page);
}

/* Interrupts are off for one page at a time. */
static void sweep_lent(struct rf_sockets *sockets, unsigned int index, unsigned int age, bool ages)
{
	struct rf_socket_lane *lane = &sockets->lanes[index];
	unsigned int left = UINT_MAX;

	while (left) {
		struct rf_txn txn = { .domain = sockets->store.domain };

		rf_txn_take_lane(&txn, index);
		left = min_t(unsigned int, left, lane->nr_lent);
		if (left) {
			struct rf_socket_page *page = dequeue(lane);

			if (rf_socket_pages_are_unused(pfn_of(page)))
				take_back(sockets, lane, page);
			else if (is_as_old(page, age, ages))
				let_idle(sockets, &txn, lane, page);
			else
				enqueue(lane, page);
			left--;
		}
		rf_txn_end(&txn);
	}
}

static void sweep_free(struct rf_sockets *sockets, unsigned int index, unsigned int age, bool ages)
{
	struct rf_socket_lane *lane = &sockets->lanes[index];
	struct rf_txn txn = { .domain = sockets->store.domain };
	struct rf_socket_page **place = &lane->free, *old;

	/* The stack has its oldest pages at the bottom. */
	rf_txn_take_lane(&txn, index);
	while (*place && !is_as_old(*place, age, ages))
		place = &(*place)->next;
	old = *place;
	*place = NULL;
	rf_txn_end(&txn);

	for (struct rf_socket_page *next; old; old = next) {
		next = old->next;
		rf_txn_take_lane(&txn, index);
		unmap_page(sockets, &txn, old);
		if (old->is_mapped)
			enqueue(lane, old);
		else
			release(sockets, old);
		rf_txn_end(&txn);
		rf_count(txn.domain->link, evictions, PAGES);
		rf_count(txn.domain->link, evictions_when_idle, age ? PAGES : 0);
	}
}

/* Unmaps the pages that have been idle for `age` agings. */
static void shrink(struct rf_sockets *sockets, unsigned int age, bool ages)
{
	for (unsigned int index = 0; index < sockets->store.domain->link->nr_lanes; index++) {
		sweep_lent(sockets, index, age, ages);
		sweep_free(sockets, index, age, ages);
	}
}

static void sockets_reclaim(struct rf_store *store)
{
	shrink(self(store), 0, false);
}

static void sockets_sweep(struct rf_store *store, bool ages)
{
	struct rf_sockets *sockets = self(store);
	bool has_too_many = atomic_read(&sockets->nr_mapped) > sockets->most;

	WRITE_ONCE(sockets->is_refused, false);
	shrink(sockets, has_too_many ? 0 : RF_AGINGS_PER_IDLE_TIME, ages);
}

static void sockets_unmap_one(struct rf_store *store, u64 address, u64 size, bool skip_sync)
{
	struct rf_socket_page *page = rf_socket_page_at(self(store), address - self(store)->base);

	/* A driver's second unmap must not make a mapped page look unmapped. */
	if (likely(page))
		atomic_dec_if_positive(&page->buffers);
}

static void sockets_unmap(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size,
			  bool skip_sync)
{
	sockets_unmap_one(store, address, size, skip_sync);
}

static void sockets_tune(struct rf_store *store, const struct rf_store_use *use,
			 const struct rf_settings *settings)
{
	struct rf_sockets *sockets = self(store);
	bool serves = use && sockets->base && sockets->is_watching;
	u64 pages = 0;

	if (serves)
		pages = min_t(u64, settings->cache_granules / 2, settings->ram_pages / RAM_SHARE);
	WRITE_ONCE(sockets->most,
		   min_t(u64, pages / PAGES, (sockets->place_mask + 1) / PLACES_PER_MAPPED_PAGE));
	store->domain->lacks_socket_pages = use && !serves;
	smp_store_release(&store->domain->sockets, serves ? sockets : NULL);
}

static int sockets_start(struct rf_store *store, const struct rf_settings *settings)
{
	u64 places = min_t(u64, roundup_pow_of_two(settings->ram_pages / PAGES), MOST_PLACES);
	struct rf_domain *domain = store->domain;
	struct rf_sockets *sockets = self(store);

	sockets->pages = kvcalloc(places, sizeof(*sockets->pages), GFP_KERNEL);
	sockets->lanes = kvcalloc(domain->link->nr_lanes, sizeof(*sockets->lanes), GFP_KERNEL);
	if (!sockets->pages || !sockets->lanes)
		return -ENOMEM;
	sockets->place_mask = places - 1;
	for (u64 place = 0; place < places; place++)
		atomic_set_release(&sockets->pages[place].buffers, -1);
	for (unsigned int index = 0; index < domain->link->nr_lanes; index++)
		sockets->lanes[index].end = &sockets->lanes[index].lent;
	sockets->base = rf_space_claim(&domain->space, &store->owner, 1) << PAGE_SHIFT;
	sockets->is_watching = rf_watch_sockets();
	return 0;
}

static void sockets_stop(struct rf_store *store)
{
	struct rf_sockets *sockets = self(store);

	for (u64 place = 0; sockets->place_mask && place <= sockets->place_mask; place++)
		if (sockets->pages[place].pfn)
			release(sockets, &sockets->pages[place]);
	if (sockets->is_watching)
		rf_unwatch_sockets();
	kvfree(sockets->pages);
	kvfree(sockets->lanes);
}

const struct rf_store_ops rf_sockets = {
	.size = sizeof(struct rf_sockets),
	.start = sockets_start,
	.tune = sockets_tune,
	.sweep = sockets_sweep,
	.stop = sockets_stop,
	.unmap = sockets_unmap,
	.unmap_one = sockets_unmap_one,
	.reclaim = sockets_reclaim,
};
