/* SPDX-License-Identifier: GPL-2.0 */
/* Allocators of I/O addresses for mappings that belong to one buffer. */
#ifndef RF_ALLOCATOR_H
#define RF_ALLOCATOR_H

#include "arena.h"

struct rf_allocator {
	const struct rf_allocator_ops *ops;
};

/* Calls that name a lane come with its lock held. */
struct rf_allocator_ops {
	const char *name;
	/* NULL if memory is short or the space has no room for this allocator. */
	struct rf_allocator *(*create)(struct rf_owner *owner);
	void (*destroy)(struct rf_allocator *allocator);
	/* The first I/O page, or 0. */
	u64 (*alloc)(struct rf_allocator *allocator, unsigned int lane, const struct rf_span *span);
	void (*free)(struct rf_allocator *allocator, unsigned int lane, u64 io_page, u32 pages);
	/* Gives the free addresses that this lane can see back to the arena. */
	void (*drain)(struct rf_allocator *allocator, unsigned int lane);
};

extern const struct rf_allocator_ops rf_magazines, rf_eiovar, rf_identity, rf_kmalloc;

/* By its number on the wire. */
static inline const struct rf_allocator_ops *rf_allocator_find(u8 id)
{
	switch (id) {
	case RINGFENCE_ALLOCATOR_MAGAZINES:
		return &rf_magazines;
	case RINGFENCE_ALLOCATOR_EIOVAR:
		return &rf_eiovar;
	case RINGFENCE_ALLOCATOR_IDENTITY:
		return &rf_identity;
	case RINGFENCE_ALLOCATOR_KMALLOC:
		return &rf_kmalloc;
	}
	return NULL;
}

static inline void rf_allocator_destroy(struct rf_allocator *allocator)
{
	if (allocator)
		allocator->ops->destroy(allocator);
}

static inline u64 rf_allocator_alloc(struct rf_allocator *allocator, unsigned int lane,
				     const struct rf_span *span)
{
	return allocator->ops->alloc(allocator, lane, span);
}

static inline void rf_allocator_free(struct rf_allocator *allocator, unsigned int lane,
				     u64 io_page, u32 pages)
{
	allocator->ops->free(allocator, lane, io_page, pages);
}

#endif
