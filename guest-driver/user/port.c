// SPDX-License-Identifier: GPL-2.0
#include "../core/port.h"

_Static_assert(sizeof(struct ringfence_counters) <= RF_PER_CPU_STRIDE, "CPUs would share counters");

_Thread_local unsigned int rf_cpu, rf_warnings;
_Thread_local bool rf_cpu_is_in_interrupt, rf_pages_are_pinned;
bool (*rf_memory_is_short)(void);

void rf_fail(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
	abort();
}

void *kzalloc(size_t size, int flags)
{
	void *memory;

	if (flags == GFP_ATOMIC && rf_memory_is_short && rf_memory_is_short())
		return NULL;
	check(!posix_memalign(&memory, 64, size));
	return memset(memory, 0, size);
}

u64 rf_pages_alloc(unsigned int order, int flags)
{
	void *memory;

	if (flags == GFP_ATOMIC && order && rf_memory_is_short && rf_memory_is_short())
		return 0;
	check(!posix_memalign(&memory, PAGE_SIZE, PAGE_SIZE << order));
	return rf_pfn_of(memset(memory, 0, PAGE_SIZE << order));
}

void rf_timer_init(struct rf_timer *timer, void (*expired)(struct rf_timer *timer))
{
	*timer = (struct rf_timer) { .expired = expired };
}

void rf_timer_arm(struct rf_timer *timer, u32 delay_us)
{
	WRITE_ONCE(timer->armed, true);
}

void rf_timer_cancel(struct rf_timer *timer)
{
	WRITE_ONCE(timer->armed, false);
}

void rf_timer_expire(struct rf_timer *timer)
{
	if (cmpxchg(&timer->armed, true, false))
		timer->expired(timer);
}
