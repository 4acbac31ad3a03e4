// SPDX-License-Identifier: GPL-2.0
#include "pools.h"
#include "slabs.h"

#define CHUNK_SHIFT (PAGE_SHIFT + RF_CHUNK_ORDER)
/* Chunks stay in the first 4 GiB of addresses, which keeps their table small. */
#define MAX_CHUNKS BIT_ULL(32 - CHUNK_SHIFT)

static bool is_pooled(const struct rf_chunk *chunk)
{
	return chunk->slot_shift <= CHUNK_SHIFT;
}

static unsigned int slots_in(unsigned int slot_shift)
{
	return slot_shift < CHUNK_SHIFT ? 1U << (CHUNK_SHIFT - slot_shift) : 1;
}

static unsigned long all_slots(const struct rf_chunk *chunk)
{
	return ~0UL >> (BITS_PER_LONG - slots_in(chunk->slot_shift));
}

struct rf_chunk *rf_chunk_at(struct rf_pools *pools, u64 address)
{
	u64 index = address >> CHUNK_SHIFT;

	return index < MAX_CHUNKS ? smp_load_acquire(&pools->chunks[index]) : NULL;
}

static void publish(struct rf_pools *pools, const struct rf_chunk *chunk, struct rf_chunk *as)
{
	for (u64 page = chunk->io_page; page < chunk->io_page + chunk->pages; page += RF_CHUNK_PAGES)
		smp_store_release(&pools->chunks[page / RF_CHUNK_PAGES], as);
}

static void free_pieces(struct rf_chunk *chunk)
{
	for (u32 i = 0; i < chunk->pages >> chunk->piece_order && chunk->pieces[i]; i++) {
		rf_pages_free(chunk->pieces[i], chunk->piece_order);
		chunk->pieces[i] = 0;
	}
}

static bool alloc_pieces(struct rf_chunk *chunk, unsigned int order)
{
	chunk->piece_order = order;
	for (u32 i = 0; i < chunk->pages >> order; i++) {
		chunk->pieces[i] = rf_pages_alloc(order, GFP_ATOMIC);
		if (!chunk->pieces[i]) {
			free_pieces(chunk);
			return false;
		}
	}
	return true;
}

static void destroy_chunk(struct rf_txn *txn, struct rf_chunk *chunk)
{
	struct rf_domain *domain = txn->domain;
	struct rf_span span = { .pages = chunk->pages };

	if (chunk->io_page)
		publish(domain->pools, chunk, NULL);
	if (chunk->slab) {
		rf_slab_rejoin(txn, chunk);
		kfree(chunk);
		return;
	}
	if (chunk->io_page) {
		/* Pages that the device may still reach are not given to anyone else. */
		if (!rf_txn_send(txn, RINGFENCE_OP_UNMAP, chunk->io_page, &span))
			return;
		rf_arena_free(&domain->arena, chunk->io_page, order_base_2(chunk->pages));
		rf_count(domain->link, pages_unmapped, chunk->pages);
	}
	free_pieces(chunk);
	atomic_add(-(int)chunk->pages, &domain->pools->pages);
	kfree(chunk);
}

static bool map_chunk(struct rf_txn *txn, struct rf_chunk *chunk, u64 limit)
{
	struct rf_span piece = { .pages = 1U << chunk->piece_order, .access = chunk->access };

	chunk->io_page = rf_arena_alloc(&txn->domain->arena, order_base_2(chunk->pages), limit);
	if (!chunk->io_page)
		return false;
	rf_count(txn->domain->link, pages_mapped, chunk->pages);
	for (u32 page = 0; page < chunk->pages && rf_txn_reserve(txn); page += piece.pages) {
		piece.pfn = chunk->pieces[page >> chunk->piece_order];
		rf_txn_add(txn, RINGFENCE_OP_MAP, chunk->io_page + page, &piece, NULL);
	}
	rf_txn_commit(txn);
	return !txn->error;
}

static bool provide_memory(struct rf_txn *txn, struct rf_chunk *chunk, u64 limit)
{
	limit = min_t(u64, limit, MAX_CHUNKS * RF_CHUNK_PAGES - 1);
	if (is_pooled(chunk) && rf_slab_cut(txn, chunk, limit))
		return true;
	return rf_pools_charge(txn->domain->pools, chunk->pages, 0) &&
	       (alloc_pieces(chunk, RF_CHUNK_ORDER) || alloc_pieces(chunk, 0)) &&
	       map_chunk(txn, chunk, limit);
}

/* Its first slot is taken. NULL with txn->error set at the cap, or if anything is short. */
static struct rf_chunk *create_chunk(struct rf_txn *txn, u64 size, u32 access, u64 limit)
{
	u64 pages = ALIGN(size, BIT_ULL(CHUNK_SHIFT)) >> PAGE_SHIFT;
	unsigned int slot_shift = order_base_2(size), slots = slots_in(slot_shift);
	struct rf_pools *pools = txn->domain->pools;
	struct rf_chunk *chunk = NULL;

	if (pages <= min_t(u64, pools->max_pages, MAX_CHUNKS * RF_CHUNK_PAGES / 2))
		chunk = kzalloc(struct_size(chunk, slots, slots) + pages * sizeof(u64),
				GFP_ATOMIC | __GFP_NOWARN);
	if (chunk) {
		*chunk = (struct rf_chunk) {
			.pages = pages,
			.access = access,
			.slot_shift = slot_shift,
			.pieces = (u64 *)&chunk->slots[slots],
		};
		chunk->free = all_slots(chunk) & ~1UL;
		if (provide_memory(txn, chunk, limit)) {
			publish(pools, chunk, chunk);
			return chunk;
		}
		destroy_chunk(txn, chunk);
	}
	txn->error = txn->error ?: -ENOMEM;
	return NULL;
}

static bool can_serve(struct rf_chunk *chunk, u64 limit)
{
	return chunk && READ_ONCE(chunk->free) && chunk->io_page + chunk->pages - 1 <= limit;
}

u64 rf_slot_take(struct rf_txn *txn, const struct rf_map_request *request, u64 size)
{
	unsigned int shift = max_t(unsigned int, order_base_2(size), RF_SMALLEST_SLOT_SHIFT);
	struct rf_lane_pools *lane = &txn->domain->pools->lanes[rf_txn_lane(txn)->index];
	u64 limit = request->dma_mask >> PAGE_SHIFT;
	struct rf_chunk **place, *chunk;
	unsigned int slot = 0;
	struct rf_pool *pool;

	if (shift > CHUNK_SHIFT) {
		chunk = create_chunk(txn, size, request->access, limit);
		return chunk ? chunk->io_page << PAGE_SHIFT : 0;
	}

	/* The oldest chunks are used first, so that the ones that a burst added go idle. */
	pool = &lane->pools[request->access - 1][shift - RF_SMALLEST_SLOT_SHIFT];
	place = can_serve(pool->latest, limit) ? &pool->latest : &pool->first;
	while (*place && !can_serve(*place, limit))
		place = &(*place)->next;
	if (*place) {
		slot = __ffs64(READ_ONCE((*place)->free));
		test_and_clear_bit(slot, &(*place)->free);
	} else {
		*place = create_chunk(txn, BIT_ULL(shift), request->access, limit);
	}
	chunk = pool->latest = *place;
	if (!chunk)
		return 0;
	chunk->age = 0;
	return (chunk->io_page << PAGE_SHIFT) + ((u64)slot << shift);
}

void rf_slot_give(struct rf_txn *txn, struct rf_chunk *chunk, u64 address)
{
	/* With its last bit set a chunk may go, so nothing touches it afterwards. */
	if (is_pooled(chunk))
		test_and_set_bit(rf_chunk_offset(chunk, address) >> chunk->slot_shift, &chunk->free);
	else
		destroy_chunk(txn, chunk);
}

/* Returns whether it destroyed a chunk. One at a time, because interrupts are off. */
static bool shrink_once(struct rf_txn *txn, struct rf_pool *pool, unsigned int age)
{
	for (struct rf_chunk **place = &pool->first, *chunk; (chunk = *place); place = &chunk->next) {
		if (smp_load_acquire(&chunk->free) == all_slots(chunk) && chunk->age >= age) {
			*place = chunk->next;
			rf_count(txn->domain->link, evictions, chunk->pages);
			destroy_chunk(txn, chunk);
			return true;
		}
	}
	for (struct rf_chunk *chunk = pool->first; chunk; chunk = chunk->next)
		chunk->age += READ_ONCE(chunk->free) == all_slots(chunk);
	return false;
}

static void shrink_pool(struct rf_domain *domain, unsigned int lane, struct rf_pool *pool,
			unsigned int age)
{
	struct rf_txn txn = { .domain = domain };
	bool shrank;

	do {
		rf_txn_take_lane(&txn, lane);
		pool->latest = NULL;
		shrank = shrink_once(&txn, pool, age);
		rf_txn_end(&txn);
	} while (shrank);
}

void rf_pools_shrink(struct rf_pools *pools, unsigned int age)
{
	for (unsigned int lane = 0; lane < pools->domain->link->nr_lanes; lane++)
		for (unsigned int access = 0; access < RF_ACCESS_KINDS; access++)
			for (unsigned int size = 0; size < RF_SLOT_SIZES; size++)
				shrink_pool(pools->domain, lane,
					    &pools->lanes[lane].pools[access][size], age);
}

int rf_pools_create(struct rf_domain *domain)
{
	const struct rf_settings *settings = &domain->link->settings;
	u64 cap = (u64)settings->cache_granules << settings->granule_order;
	struct rf_pools *pools = kzalloc(sizeof(*pools), GFP_KERNEL);

	if (!pools)
		return -ENOMEM;
	pools->domain = domain;
	pools->max_pages = min_t(u64, max_t(u64, cap, RF_CHUNK_PAGES), MAX_CHUNKS * RF_CHUNK_PAGES);
	pools->chunks = kvcalloc(MAX_CHUNKS, sizeof(*pools->chunks), GFP_KERNEL);
	pools->lanes = kvcalloc(domain->link->nr_lanes, sizeof(*pools->lanes), GFP_KERNEL);
	domain->pools = pools;
	return pools->chunks && pools->lanes ? 0 : -ENOMEM;
}

void rf_pools_destroy(struct rf_pools *pools)
{
	if (!pools)
		return;
	kvfree(pools->chunks);
	kvfree(pools->lanes);
	kfree(pools);
}
