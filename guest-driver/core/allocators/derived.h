/* SPDX-License-Identifier: GPL-2.0 */
/* The base of allocators that derive an address from another, with magazines where they cannot. */
#ifndef RF_DERIVED_H
#define RF_DERIVED_H

#include "../allocator.h"

struct rf_derived {
	struct rf_allocator base;
	struct rf_allocator *fallback;
	const struct rf_space *space;
	/* Derived addresses start here, above the arena. 0 if there is no room for them. */
	u64 first_page;
	/* Bits that the allocator keeps for itself, if any. */
	unsigned long *bits;
};

static inline struct rf_derived *rf_derived(struct rf_allocator *allocator)
{
	return container_of(allocator, struct rf_derived, base);
}

static inline bool rf_derived_made(const struct rf_derived *derived, u64 io_page)
{
	return io_page >> derived->space->window_shift;
}

struct rf_allocator *rf_derived_create(const struct rf_allocator_ops *ops, struct rf_owner *owner,
				       u64 first_page, u64 nr_bits);
void rf_derived_destroy(struct rf_allocator *allocator);
void rf_derived_drain(struct rf_allocator *allocator, unsigned int lane);

#endif
