// SPDX-License-Identifier: GPL-2.0
/*
 * Dynamic identity (Peleg et al., 2015): the physical address, with the access in the top bits.
 * Falls back when a page already has such a mapping, the device's mask is too narrow, or the
 * host's address width has no room for the windows.
 */
#include "derived.h"

static void release(struct rf_derived *identity, u64 io_page, u32 pages)
{
	u64 first = rf_space_index(identity->space, identity->first_page, io_page);

	while (pages--)
		clear_bit_unlock(first + pages, identity->bits);
}

static bool claim(struct rf_derived *identity, u64 io_page, u32 pages)
{
	u64 first = rf_space_index(identity->space, identity->first_page, io_page);

	for (u32 i = 0; i < pages; i++) {
		if (test_and_set_bit_lock(first + i, identity->bits)) {
			release(identity, io_page, i);
			return false;
		}
	}
	return true;
}

static u64 identity_alloc(struct rf_allocator *allocator, unsigned int lane,
			  const struct rf_span *span)
{
	struct rf_derived *identity = rf_derived(allocator);
	u64 io_page = rf_space_identity(identity->space, identity->first_page, span->access - 1,
					span);

	/* Its bits span the RAM that there was at the start. */
	if (io_page && span->pfn + span->pages <= identity->space->ram_pages &&
	    claim(identity, io_page, span->pages))
		return io_page;
	return rf_allocator_alloc(identity->fallback, lane, span);
}

static void identity_free(struct rf_allocator *allocator, unsigned int lane, u64 io_page,
			  u32 pages)
{
	struct rf_derived *identity = rf_derived(allocator);

	if (rf_derived_made(identity, io_page))
		release(identity, io_page, pages);
	else
		rf_allocator_free(identity->fallback, lane, io_page, pages);
}

static struct rf_allocator *identity_create(struct rf_owner *owner)
{
	struct rf_space *space = owner->arena->space;

	return rf_derived_create(&rf_identity, owner, rf_space_claim(space, owner, RF_ACCESS_KINDS),
				 RF_ACCESS_KINDS * space->ram_pages);
}

const struct rf_allocator_ops rf_identity = {
	.name = "identity",
	.create = identity_create,
	.destroy = rf_derived_destroy,
	.alloc = identity_alloc,
	.free = identity_free,
	.drain = rf_derived_drain,
};
