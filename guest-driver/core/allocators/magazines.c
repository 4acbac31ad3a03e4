// SPDX-License-Identifier: GPL-2.0
/*
 * Per-vCPU magazines over a shared depot (Peleg et al., 2015). With two magazines for each size,
 * a lane visits the depot at most once in RF_MAGAZINE_SIZE operations.
 */
#include "../allocator.h"
#include "magazine.h"

struct pair {
	struct rf_magazine *loaded, *previous;
};

struct magazines {
	struct rf_allocator base;
	struct rf_owner *owner;
	struct {
		spinlock_t lock;
		struct rf_magazine *full[RF_MAGAZINE_ORDERS];
		struct rf_magazine *spares;
	} ____cacheline_aligned depot;
	struct {
		struct pair pairs[RF_MAGAZINE_ORDERS];
	} ____cacheline_aligned lanes[];
};

static struct magazines *self(struct rf_allocator *allocator)
{
	return container_of(allocator, struct magazines, base);
}

/* `loaded` is empty. */
static void load_full(struct magazines *magazines, struct pair *pair, unsigned int order)
{
	swap(pair->loaded, pair->previous);
	if (rf_magazine_has_ranges(pair->loaded))
		return;

	rf_count(magazines->owner->arena->link, pool_misses, 1);
	spin_lock(&magazines->depot.lock);
	if (magazines->depot.full[order]) {
		if (pair->loaded)
			rf_magazine_link(&magazines->depot.spares, pair->loaded);
		pair->loaded = rf_magazine_unlink(&magazines->depot.full[order]);
	}
	spin_unlock(&magazines->depot.lock);
}

/* `loaded` is full. */
static void load_empty(struct magazines *magazines, struct pair *pair, unsigned int order)
{
	swap(pair->loaded, pair->previous);
	if (rf_magazine_has_room(pair->loaded))
		return;

	rf_count(magazines->owner->arena->link, pool_misses, 1);
	spin_lock(&magazines->depot.lock);
	if (pair->loaded)
		rf_magazine_link(&magazines->depot.full[order], pair->loaded);
	pair->loaded = rf_magazine_empty(&magazines->depot.spares);
	spin_unlock(&magazines->depot.lock);
}

static u64 magazines_alloc(struct rf_allocator *allocator, unsigned int lane,
			   const struct rf_span *span)
{
	struct magazines *magazines = self(allocator);
	unsigned int order = order_base_2(span->pages);
	u64 io_page = 0;

	if (order < RF_MAGAZINE_ORDERS) {
		struct pair *pair = &magazines->lanes[lane].pairs[order];

		if (!rf_magazine_has_ranges(pair->loaded))
			load_full(magazines, pair, order);
		io_page = rf_magazine_pop(pair->loaded, span);
	}
	return io_page ?: rf_arena_alloc(magazines->owner, order, span->limit);
}

static void magazines_free(struct rf_allocator *allocator, unsigned int lane, u64 io_page,
			   u32 pages)
{
	struct magazines *magazines = self(allocator);
	unsigned int order = order_base_2(pages);

	if (order < RF_MAGAZINE_ORDERS) {
		struct pair *pair = &magazines->lanes[lane].pairs[order];

		if (!rf_magazine_has_room(pair->loaded))
			load_empty(magazines, pair, order);
		if (pair->loaded) {
			pair->loaded->io_pages[pair->loaded->count++] = io_page;
			return;
		}
	}
	rf_arena_free(magazines->owner, io_page, order);
}

static void magazines_drain(struct rf_allocator *allocator, unsigned int lane)
{
	struct magazines *magazines = self(allocator);

	spin_lock(&magazines->depot.lock);
	for (unsigned int order = 0; order < RF_MAGAZINE_ORDERS; order++) {
		struct pair *pair = &magazines->lanes[lane].pairs[order];

		rf_magazine_drain(&pair->loaded, magazines->owner, order);
		rf_magazine_drain(&pair->previous, magazines->owner, order);
		rf_magazine_drain(&magazines->depot.full[order], magazines->owner, order);
	}
	rf_magazine_drain(&magazines->depot.spares, magazines->owner, 0);
	spin_unlock(&magazines->depot.lock);
}

static struct rf_allocator *magazines_create(struct rf_owner *owner)
{
	unsigned int nr_lanes = owner->arena->link->nr_lanes;
	struct magazines *magazines;

	magazines = kvzalloc(struct_size(magazines, lanes, nr_lanes), GFP_KERNEL);
	if (!magazines)
		return NULL;
	magazines->base.ops = &rf_magazines;
	magazines->owner = owner;
	spin_lock_init(&magazines->depot.lock);
	return &magazines->base;
}

static void magazines_destroy(struct rf_allocator *allocator)
{
	kvfree(self(allocator));
}

const struct rf_allocator_ops rf_magazines = {
	.name = "magazines",
	.create = magazines_create,
	.destroy = magazines_destroy,
	.alloc = magazines_alloc,
	.free = magazines_free,
	.drain = magazines_drain,
};
