// SPDX-License-Identifier: GPL-2.0
/*
 * Restarting a NIC whose queue the host has stopped. No watchdog covers a receive queue, and
 * igb's own hang check can keep the transmit watchdog from ever firing.
 */
#include <linux/rtnetlink.h>

#include "../../core/map.h"
#include "groups.h"

/* A driver that is always wrong is restarted no faster than this. */
#define RECOVERY_DELAY (2 * HZ)

void rf_note_stopped(struct rf_transport *transport, u32 endpoint)
{
	struct rf_frontend *frontend = rf_frontend_of(transport);

	set_bit(endpoint % RF_ENDPOINT_IDS, frontend->stopped);
	queue_delayed_work(rf_workqueue, &frontend->recover, RECOVERY_DELAY);
}

static void restart_stopped(struct rf_group *group, struct rf_pause *pause)
{
	for (unsigned int i = 0; i < group->nr_devices; i++) {
		struct pci_dev *pdev = group->devices[i];

		if (test_and_clear_bit(rf_endpoint_id(pdev) % RF_ENDPOINT_IDS,
				       group->frontend->stopped))
			rf_pause_nics(pause, pdev);
	}
}

void rf_recover(struct work_struct *work)
{
	struct rf_frontend *frontend = container_of(work, struct rf_frontend, recover.work);
	struct rf_pause *pause = kzalloc(sizeof(*pause), GFP_KERNEL);
	struct rf_group *group;

	if (!pause)
		return;
	mutex_lock(&frontend->groups_lock);
	if (rf_pause_begin(pause)) {
		rf_for_each_group(group, frontend)
			restart_stopped(group, pause);
		for (unsigned int i = 0; i < pause->count; i++)
			netdev_warn(pause->nics[i].netdev, "the host stopped a queue; restarting\n");
		/* A page that the host could not pin may be idle in a cache now. */
		rcu_read_lock();
		rf_reclaim(&frontend->transport.link);
		rcu_read_unlock();
		rf_resume_nics(pause);
	} else {
		queue_delayed_work(rf_workqueue, &frontend->recover, RECOVERY_DELAY);
	}
	mutex_unlock(&frontend->groups_lock);
	rf_await_links(pause);
	kfree(pause);
}
