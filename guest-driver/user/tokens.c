// SPDX-License-Identifier: GPL-2.0
/*
 * A model of kmalloc, for the allocator that is built on it: per-CPU stacks of free objects,
 * cut from pages that lie anywhere in RAM. The smallest object has 8 bytes, as in Linux.
 */
#include "port.h"

#define MIN_ORDER 3
/* A prime, so that its multiples visit every page. */
#define SCATTER 1000003

static struct stack {
	u64 *objects;
	size_t count, room;
} ____cacheline_aligned stacks[RF_CPUS][PAGE_SHIFT + 1];
static u64 nr_pages, pages_taken;
static u8 *order_of_page;

void rf_tokens_reset(u64 ram_pages)
{
	for (unsigned int cpu = 0; cpu < RF_CPUS; cpu++)
		for (unsigned int order = 0; order <= PAGE_SHIFT; order++)
			free(stacks[cpu][order].objects);
	memset(stacks, 0, sizeof(stacks));
	free(order_of_page);
	order_of_page = kzalloc(ram_pages, GFP_KERNEL);
	nr_pages = ram_pages;
	pages_taken = 0;
}

void rf_token_free(u64 phys)
{
	struct stack *stack = &stacks[rf_cpu][order_of_page[phys >> PAGE_SHIFT]];

	if (stack->count == stack->room) {
		stack->room = 2 * stack->room + 512;
		stack->objects = realloc(stack->objects, stack->room * sizeof(u64));
		check(stack->objects);
	}
	stack->objects[stack->count++] = phys;
}

static bool refill(unsigned int order)
{
	u64 taken = __atomic_add_fetch(&pages_taken, 1, __ATOMIC_RELAXED);
	u64 page = taken * SCATTER % nr_pages;

	if (taken >= nr_pages)
		return false;
	order_of_page[page] = order;
	for (u64 offset = 0; offset < PAGE_SIZE; offset += BIT_ULL(order))
		rf_token_free(page * PAGE_SIZE + offset);
	return true;
}

void *rf_token_alloc(size_t size)
{
	unsigned int order = max_t(unsigned int, MIN_ORDER, order_base_2(size));
	struct stack *stack;

	if (order > PAGE_SHIFT || (rf_memory_is_short && rf_memory_is_short()))
		return NULL;
	stack = &stacks[rf_cpu][order];
	if (!stack->count && !refill(order))
		return NULL;
	return (void *)(uintptr_t)stack->objects[--stack->count];
}
