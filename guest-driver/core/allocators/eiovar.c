// SPDX-License-Identifier: GPL-2.0
/*
 * EiovaR (Malka et al., 2015): a free list for each size in front of the arena.
 * Constant time, but every vCPU takes the one lock.
 */
#include "../allocator.h"
#include "magazine.h"

struct eiovar {
	struct rf_allocator base;
	struct rf_owner *owner;
	spinlock_t lock;
	/* Only the first magazine of a list can be partly filled, and none is empty. */
	struct rf_magazine *lists[RF_MAGAZINE_ORDERS];
	struct rf_magazine *spares;
};

static struct eiovar *self(struct rf_allocator *allocator)
{
	return container_of(allocator, struct eiovar, base);
}

static u64 eiovar_alloc(struct rf_allocator *allocator, unsigned int lane,
			const struct rf_span *span)
{
	struct eiovar *eiovar = self(allocator);
	unsigned int order = order_base_2(span->pages);
	u64 io_page = 0;

	if (order < RF_MAGAZINE_ORDERS) {
		struct rf_magazine **list = &eiovar->lists[order];

		rf_count(eiovar->owner->arena->link, pool_misses, 1);
		spin_lock(&eiovar->lock);
		io_page = rf_magazine_pop(*list, span);
		if (io_page && !(*list)->count)
			rf_magazine_link(&eiovar->spares, rf_magazine_unlink(list));
		spin_unlock(&eiovar->lock);
	}
	return io_page ?: rf_arena_alloc(eiovar->owner, order, span->limit);
}

static bool keep(struct eiovar *eiovar, u64 io_page, unsigned int order)
{
	struct rf_magazine *top;

	rf_count(eiovar->owner->arena->link, pool_misses, 1);
	spin_lock(&eiovar->lock);
	top = eiovar->lists[order];
	if (!rf_magazine_has_room(top)) {
		top = rf_magazine_empty(&eiovar->spares);
		if (top)
			rf_magazine_link(&eiovar->lists[order], top);
	}
	if (top)
		top->io_pages[top->count++] = io_page;
	spin_unlock(&eiovar->lock);
	return top;
}

static void eiovar_free(struct rf_allocator *allocator, unsigned int lane, u64 io_page, u32 pages)
{
	struct eiovar *eiovar = self(allocator);
	unsigned int order = order_base_2(pages);

	if (order >= RF_MAGAZINE_ORDERS || !keep(eiovar, io_page, order))
		rf_arena_free(eiovar->owner, io_page, order);
}

static void eiovar_drain(struct rf_allocator *allocator, unsigned int lane)
{
	struct eiovar *eiovar = self(allocator);

	spin_lock(&eiovar->lock);
	for (unsigned int order = 0; order < RF_MAGAZINE_ORDERS; order++)
		rf_magazine_drain(&eiovar->lists[order], eiovar->owner, order);
	rf_magazine_drain(&eiovar->spares, eiovar->owner, 0);
	spin_unlock(&eiovar->lock);
}

static struct rf_allocator *eiovar_create(struct rf_owner *owner)
{
	struct eiovar *eiovar = kzalloc(sizeof(*eiovar), GFP_KERNEL);

	if (!eiovar)
		return NULL;
	eiovar->base.ops = &rf_eiovar;
	eiovar->owner = owner;
	spin_lock_init(&eiovar->lock);
	return &eiovar->base;
}

static void eiovar_destroy(struct rf_allocator *allocator)
{
	kfree(self(allocator));
}

const struct rf_allocator_ops rf_eiovar = {
	.name = "eiovar",
	.create = eiovar_create,
	.destroy = eiovar_destroy,
	.alloc = eiovar_alloc,
	.free = eiovar_free,
	.drain = eiovar_drain,
};
