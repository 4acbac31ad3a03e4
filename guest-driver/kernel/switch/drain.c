// SPDX-License-Identifier: GPL-2.0
/*
 * Waiting for the buffers that expose more than a new policy allows. Posted receive buffers go
 * only as packets come, and recycled pages never do, so in the end a NIC's driver is restarted.
 * The caller holds groups_lock and RTNL.
 */
#include <linux/delay.h>

#include "switch.h"

/* The waits for transfers that are under way, for a disk's, and for a closed NIC's last pages. */
#define TRANSFER_PATIENCE (HZ / 5)
#define DISK_PATIENCE (10 * HZ)
#define CLOSED_PATIENCE (HZ / 2)

/* A group that is sure to keep buffers with any of this exposure. */
struct rf_group *rf_find_obstacle(struct rf_frontend *frontend, u32 forbidden)
{
	struct rf_group *group;

	rf_for_each_group(group, frontend)
		if (rf_is_sure_to_keep(group, forbidden))
			return group;
	return NULL;
}

/* Whether those buffers have gone in time, apart from those that a NIC is known to keep. */
static bool await(struct rf_group *group, u32 unwanted, unsigned long deadline)
{
	struct rf_domain *domain = &group->domain;
	bool has_nic = rf_has_running_nic(group);

	while (rf_domain_buffers(domain, unwanted) >
	       (has_nic ? rf_domain_lasting(domain, unwanted) : 0)) {
		if (time_after(jiffies, deadline))
			return false;
		fsleep(2 * USEC_PER_MSEC);
	}
	return true;
}

static void restart(struct rf_group *group, u32 unwanted, struct rf_pause *pause)
{
	for (unsigned int i = 0; i < group->nr_devices; i++) {
		rf_pause_nics(pause, group->devices[i]);
		rf_forgotten_release(&group->devices[i]->dev);
	}
	await(group, unwanted, jiffies + CLOSED_PATIENCE);
	rf_domain_note_closed(&group->domain);
}

/* A restart gains nothing if the new buffers would go in place too. */
static u32 unwanted_in(struct rf_group *group, u32 unwanted, u32 forbidden)
{
	return (unwanted & ~rf_uncopied_exposure(group)) | forbidden;
}

/*
 * Gets rid of the buffers with any `unwanted` exposure, as far as it can. NICs that it has stopped
 * stay so. Returns a group that keeps one with a `forbidden` exposure, if there is one.
 */
struct rf_group *rf_drain(struct rf_frontend *frontend, u32 unwanted, u32 forbidden,
			  struct rf_pause *pause)
{
	unsigned long start = jiffies;
	struct rf_group *group;

	/* The other devices first, so that their refusal costs no NIC its link. */
	rf_for_each_group(group, frontend) {
		if (rf_has_running_nic(group))
			continue;
		if (!await(group, unwanted_in(group, unwanted, forbidden),
			   start + (rf_is_storage(group) ? DISK_PATIENCE : TRANSFER_PATIENCE)) &&
		    rf_domain_buffers(&group->domain, forbidden))
			return group;
	}
	rf_for_each_group(group, frontend) {
		if (!rf_has_running_nic(group))
			continue;
		if (!await(group, unwanted_in(group, unwanted, forbidden), start + TRANSFER_PATIENCE))
			restart(group, unwanted, pause);
		if (rf_domain_buffers(&group->domain, forbidden))
			return group;
	}
	return NULL;
}
