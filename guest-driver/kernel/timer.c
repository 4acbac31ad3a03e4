// SPDX-License-Identifier: GPL-2.0
/* Flush timers are hrtimers, because a jiffy can be as long as the whole delay. */
#include "../core/port.h"
#include "compat.h"

static enum hrtimer_restart hrtimer_expired(struct hrtimer *hrtimer)
{
	struct rf_timer *timer = container_of(hrtimer, struct rf_timer, hrtimer);

	timer->expired(timer);
	return HRTIMER_NORESTART;
}

void rf_timer_init(struct rf_timer *timer, void (*expired)(struct rf_timer *timer))
{
	hrtimer_setup(&timer->hrtimer, hrtimer_expired, CLOCK_MONOTONIC,
		      HRTIMER_MODE_REL_PINNED_SOFT);
	timer->expired = expired;
}

void rf_timer_arm(struct rf_timer *timer, u32 delay_us)
{
	hrtimer_start(&timer->hrtimer, ns_to_ktime((u64)delay_us * NSEC_PER_USEC),
		      HRTIMER_MODE_REL_PINNED_SOFT);
}

void rf_timer_cancel(struct rf_timer *timer)
{
	hrtimer_cancel(&timer->hrtimer);
}
