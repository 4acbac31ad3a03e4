// SPDX-License-Identifier: GPL-2.0
#include "derived.h"

struct rf_allocator *rf_derived_create(const struct rf_allocator_ops *ops, struct rf_owner *owner,
				       u64 first_page, u64 nr_bits)
{
	struct rf_derived *derived = kzalloc(sizeof(*derived), GFP_KERNEL);

	if (!derived)
		return NULL;
	*derived = (struct rf_derived) {
		.base.ops = ops,
		.fallback = rf_magazines.create(owner),
		.space = owner->arena->space,
		.first_page = first_page,
		.bits = kvcalloc(nr_bits / BITS_PER_LONG + 1, sizeof(long), GFP_KERNEL),
	};
	if (derived->fallback && derived->bits)
		return &derived->base;
	rf_derived_destroy(&derived->base);
	return NULL;
}

void rf_derived_destroy(struct rf_allocator *allocator)
{
	struct rf_derived *derived = rf_derived(allocator);

	if (derived->fallback)
		rf_magazines.destroy(derived->fallback);
	kvfree(derived->bits);
	kfree(derived);
}

void rf_derived_drain(struct rf_allocator *allocator, unsigned int lane)
{
	rf_magazines.drain(rf_derived(allocator)->fallback, lane);
}
