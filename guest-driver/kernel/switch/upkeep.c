// SPDX-License-Identifier: GPL-2.0
/* What the frontend does by the clock. */
#include "switch.h"

void rf_sweep_and_report(struct rf_frontend *frontend, bool ages)
{
	struct rf_group *group;

	lockdep_assert_held(&frontend->groups_lock);
	rf_for_each_group(group, frontend) {
		rf_forgotten_sweep(group);
		rf_domain_sweep(&group->domain, ages);
		/* dma_set_mask() has Linux make every sync again. */
		rf_tell_of_syncs(&group->domain);
		rf_holdings_report(group, 0);
		rf_drivers_report(group, false);
	}
}

void rf_upkeep(struct work_struct *work)
{
	struct rf_switcher *switcher = container_of(work, struct rf_switcher, upkeep.work);
	struct rf_frontend *frontend = switcher->frontend;
	unsigned long period, since;

	guard(mutex)(&frontend->groups_lock);
	period = msecs_to_jiffies(frontend->settings.idle_ms / RF_AGINGS_PER_IDLE_TIME) ?: 1;
	since = jiffies - switcher->last_aging;
	if (since >= period)
		switcher->last_aging = jiffies;
	rf_sweep_and_report(frontend, since >= period);
	rf_finish_switch(switcher);
	/* A short idle time makes this work run more often than a NIC should be asked. */
	if (!time_in_range(jiffies, switcher->last_traffic, switcher->last_traffic + HZ / 2)) {
		switcher->last_traffic = jiffies;
		rf_traffic_update(frontend);
	}
	queue_delayed_work(rf_workqueue, &switcher->upkeep,
			   min_t(unsigned long, HZ, since >= period ? period : period - since));
}
