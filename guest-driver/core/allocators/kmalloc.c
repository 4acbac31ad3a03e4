// SPDX-License-Identifier: GPL-2.0
/*
 * IOVA-kmalloc (Peleg et al., 2015): n bytes from kmalloc stand for n I/O pages, and their
 * physical address is the page number. That takes 13 more address bits than the RAM has: 12 for
 * the page, and one to stay clear of the windows. Falls back when the device's mask is too narrow,
 * or the host has no more page tables for such scattered addresses.
 */
#include "derived.h"

/* 1 TiB: above all windows of a small guest, and above AMD's hole. */
#define MIN_FIRST_PAGE BIT_ULL(28)

static u64 kmalloc_alloc(struct rf_allocator *allocator, unsigned int lane,
			 const struct rf_span *span)
{
	struct rf_derived *derived = rf_derived(allocator);
	void *token = NULL;

	/* A power of two is aligned to its size, so the range crosses no DMA boundary. */
	if (derived->first_page && 2 * derived->first_page - 1 <= span->limit && !span->is_retry)
		token = rf_token_alloc(roundup_pow_of_two(span->pages));
	if (token && rf_token_to_phys(token) < derived->first_page)
		return derived->first_page + rf_token_to_phys(token);
	/* It is in RAM that came later, past the range. */
	if (token)
		rf_token_free(rf_token_to_phys(token));
	return rf_allocator_alloc(derived->fallback, lane, span);
}

static void kmalloc_free(struct rf_allocator *allocator, unsigned int lane, u64 io_page, u32 pages)
{
	struct rf_derived *derived = rf_derived(allocator);

	if (rf_derived_made(derived, io_page))
		rf_token_free(io_page - derived->first_page);
	else
		rf_allocator_free(derived->fallback, lane, io_page, pages);
}

static struct rf_allocator *kmalloc_create(struct rf_owner *owner)
{
	struct rf_space *space = owner->arena->space;
	u64 first_page = max_t(u64, MIN_FIRST_PAGE,
			       roundup_pow_of_two(space->ram_pages << PAGE_SHIFT));

	if (!rf_space_usable(space, first_page, 2 * first_page - 1))
		return NULL;
	first_page = max_t(u64, first_page, (u64)RF_WINDOWS << space->window_shift);
	if (!rf_space_usable(space, first_page, 2 * first_page - 1) ||
	    !rf_space_claim_above(space, owner, (struct rf_range) { first_page, first_page }))
		first_page = 0;
	return rf_derived_create(&rf_kmalloc, owner, first_page, 0);
}

const struct rf_allocator_ops rf_kmalloc = {
	.name = "kmalloc",
	.create = kmalloc_create,
	.destroy = rf_derived_destroy,
	.alloc = kmalloc_alloc,
	.free = kmalloc_free,
	.drain = rf_derived_drain,
};
