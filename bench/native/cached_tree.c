// SPDX-License-Identifier: GPL-2.0
/*
 * Linux's allocator before 4.7, as Malka et al. describe it: a red-black tree of the ranges in
 * use, behind one lock. A search for a gap walks down from a cached node, which is the last range
 * made, or the one above a higher range that was freed. The walk here follows a list, which is
 * faster than the tree's predecessors, so the baseline loses nothing by it.
 */
#define _GNU_SOURCE
#include <search.h>

#include "cached_tree.h"

struct range {
	u64 io_page;
	struct range *above, *below;
};

struct tree {
	struct rf_allocator base;
	struct rf_link *link;
	spinlock_t lock;
	void *root;
	/* Stands for the end of the 32-bit addresses. */
	struct range top;
	struct range *cached;
};

static int compare(const void *left, const void *right)
{
	const struct range *a = left, *b = right;

	return (a->io_page > b->io_page) - (a->io_page < b->io_page);
}

static u64 tree_alloc(struct rf_allocator *allocator, unsigned int lane, const struct rf_span *span)
{
	struct tree *tree = container_of(allocator, struct tree, base);
	struct range *range = malloc(sizeof(*range)), *above;

	check(range && span->pages == 1);
	rf_count(tree->link, pool_misses, 1);
	spin_lock(&tree->lock);
	above = tree->cached;
	while (above->below && above->below->io_page == above->io_page - 1)
		above = above->below;
	*range = (struct range) { above->io_page - 1, above, above->below };
	if (range->below)
		range->below->above = range;
	tree->cached = above->below = range;
	check(tsearch(range, &tree->root, compare));
	spin_unlock(&tree->lock);
	return range->io_page;
}

static void tree_free(struct rf_allocator *allocator, unsigned int lane, u64 io_page, u32 pages)
{
	struct tree *tree = container_of(allocator, struct tree, base);
	struct range key = { io_page }, *range;

	rf_count(tree->link, pool_misses, 1);
	spin_lock(&tree->lock);
	range = *(struct range **)tfind(&key, &tree->root, compare);
	if (io_page >= tree->cached->io_page)
		tree->cached = range->above;
	range->above->below = range->below;
	if (range->below)
		range->below->above = range->above;
	tdelete(&key, &tree->root, compare);
	spin_unlock(&tree->lock);
	free(range);
}

static void tree_drain(struct rf_allocator *allocator, unsigned int lane)
{
}

static struct rf_allocator *tree_create(struct rf_owner *owner)
{
	struct tree *tree = kzalloc(sizeof(*tree), GFP_KERNEL);

	tree->base.ops = &cached_tree;
	tree->link = owner->arena->link;
	tree->top.io_page = BIT_ULL(32 - PAGE_SHIFT);
	tree->cached = &tree->top;
	return &tree->base;
}

static void tree_destroy(struct rf_allocator *allocator)
{
	struct tree *tree = container_of(allocator, struct tree, base);

	tdestroy(tree->root, free);
	free(tree);
}

const struct rf_allocator_ops cached_tree = {
	.name = "cached tree",
	.create = tree_create,
	.destroy = tree_destroy,
	.alloc = tree_alloc,
	.free = tree_free,
	.drain = tree_drain,
};
