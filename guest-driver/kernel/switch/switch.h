/* SPDX-License-Identifier: GPL-2.0 */
/* Following the host to another policy, and what the frontend does by the clock. */
#ifndef RF_SWITCH_H
#define RF_SWITCH_H

#include "../groups/groups.h"

struct rf_switcher {
	struct rf_frontend *frontend;
	struct work_struct follow_offer;
	struct delayed_work upkeep;
	/* groups_lock covers the rest. The last step of a failed switch waits here for the host. */
	struct ringfence_switch last_step;
	/* The time of the last aging of idle pages, in jiffies. */
	unsigned long last_aging;
	unsigned long last_traffic;
};

/* switch.c */
void rf_follow_offer(struct work_struct *work);
/* Sends `last_step`, which the host refuses while too much is still mapped. */
void rf_finish_switch(struct rf_switcher *switcher);

/* drain.c */
struct rf_group *rf_find_obstacle(struct rf_frontend *frontend, u32 forbidden);
struct rf_group *rf_drain(struct rf_frontend *frontend, u32 unwanted, u32 forbidden,
			  struct rf_pause *pause);

/* upkeep.c */
void rf_upkeep(struct work_struct *work);
/* This needs groups_lock. */
void rf_sweep_and_report(struct rf_frontend *frontend, bool ages);

#endif
