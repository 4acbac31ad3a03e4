// SPDX-License-Identifier: GPL-2.0
/* Following the host to another policy. docs/protocol.md has the steps. */
#include <linux/virtio_config.h>

#include "../../core/catalog.h"
#include "../../core/map.h"
#include "../../core/map_queue.h"
#include "switch.h"

/* A lent group's domain stays empty. */
#define for_each_own_group(group, attempt) \
	rf_for_each_group(group, (attempt)->frontend) \
		if (!(group)->is_lent)

/* Which policy's requests the host takes, and whether the guest runs that policy. */
enum stage {
	/* The host and the guest have the old policy. */
	OFFERED,
	/* The host and the guest have the new policy. */
	COMMITTED,
	/* The host has the new policy, which the guest could not start. An UNDO may mend that. */
	HOST_ALONE,
	/* The host and the guest are back on the old policy. */
	UNDONE,
	/* The guest cannot run the host's policy, and no step is left to try. */
	ADRIFT,
};

struct attempt {
	struct rf_switcher *switcher;
	struct rf_frontend *frontend;
	u32 generation;
	struct ringfence_policy offer;
	enum stage stage;
	struct rf_pause pause;
	s64 paused_us;
	/* The group whose drivers keep what they would have to give up. */
	struct rf_group *busy;
};

static struct ringfence_switch step_of(struct attempt *attempt, u32 step, u64 value)
{
	return (struct ringfence_switch) {
		.type = cpu_to_le32(RINGFENCE_T_SWITCH),
		.generation = cpu_to_le32(attempt->generation),
		.step = cpu_to_le32(step),
		.value = cpu_to_le64(value),
	};
}

static int send_step(struct attempt *attempt, u32 step, u64 value)
{
	struct ringfence_switch request = step_of(attempt, step, value);

	return rf_request(&attempt->frontend->transport, &request, sizeof(request),
			  step == RINGFENCE_SWITCH_BEGIN ? &attempt->offer : NULL,
			  sizeof(attempt->offer));
}

static int prepare_all(struct attempt *attempt, const struct rf_settings *settings)
{
	struct rf_group *group;
	int error = 0;

	for_each_own_group(group, attempt)
		error = error ?: rf_domain_prepare(&group->domain, settings);
	return error;
}

/* Gives these settings to all groups or to none. */
static int adopt(struct attempt *attempt, const struct rf_settings *settings)
{
	struct rf_frontend *frontend = attempt->frontend;
	int error = prepare_all(attempt, settings);
	struct rf_group *group;

	if (error == -ENOMEM) {
		rcu_read_lock();
		rf_reclaim(&frontend->transport.link);
		rcu_read_unlock();
		error = prepare_all(attempt, settings);
	}
	if (!error) {
		frontend->settings = *settings;
		for_each_own_group(group, attempt) {
			rf_domain_adopt(&group->domain, settings);
			rf_group_queue_maps(group);
		}
	}
	rf_sweep_and_report(frontend, false);
	return error;
}

static int note_busy(struct attempt *attempt, struct rf_group *group)
{
	attempt->busy = attempt->busy ?: group;
	return group ? -EBUSY : 0;
}

/* A grant cannot become a mapping, nor a mapping a grant. */
static int empty_all(struct attempt *attempt)
{
	struct rf_group *group;

	if (note_busy(attempt, rf_drain(attempt->frontend, RF_EVERY_BUFFER, RF_EVERY_BUFFER,
					&attempt->pause)))
		return -EBUSY;
	for_each_own_group(group, attempt) {
		rf_domain_close(&group->domain);
		if (rf_domain_buffers(&group->domain, RF_EVERY_BUFFER))
			return note_busy(attempt, group);
	}
	for_each_own_group(group, attempt)
		rf_domain_drop(&group->domain, RF_EVERY_BUFFER);
	return 0;
}

/* Asks the host to take this step, after which its traps may be others. */
static int drop_queues_and_send(struct attempt *attempt, u32 step)
{
	struct rf_group *group;
	u64 coherent_pages = 0;

	for_each_own_group(group, attempt) {
		rf_map_queues_destroy(&group->domain);
		coherent_pages += atomic_read(&group->domain.coherent_pages);
	}
	return send_step(attempt, step, coherent_pages);
}

static u64 failed_maps(struct rf_link *link)
{
	return rf_counters_sum(link, offsetof(struct ringfence_counters, failures));
}

/* Fails unless the stopped NICs open and fill their rings, and then stops them again. */
static int try_nics(struct attempt *attempt)
{
	u64 failed = failed_maps(&attempt->frontend->transport.link);

	if (!attempt->pause.count)
		return 0;
	if (!rf_open_nics(&attempt->pause) && failed_maps(&attempt->frontend->transport.link) == failed)
		return 0;
	rf_stop_nics(&attempt->pause);
	return -ENOMEM;
}

/* What has to drain. A switch that failed may have left buffers that its own policy forbids. */
static u32 unwanted_under(struct attempt *attempt, const struct rf_settings *to)
{
	u32 present = rf_settings_exposure(&attempt->frontend->settings);
	struct rf_group *group;

	for_each_own_group(group, attempt)
		rf_for_each_store(store, &group->domain)
			present |= store->exposure & RINGFENCE_EXPOSES_TOO_MUCH;
	return present & ~rf_settings_exposure(to);
}

/* Takes the guest from the settings in force to others, with COMMIT or UNDO. */
static int cross(struct attempt *attempt, const struct rf_settings *to, u32 step)
{
	bool empties = le32_to_cpu(attempt->offer.flags) & RINGFENCE_POLICY_F_EMPTY;
	struct rf_frontend *frontend = attempt->frontend;
	struct rf_settings from = frontend->settings;
	u32 unwanted = unwanted_under(attempt, to);
	u32 forbidden = empties ? RF_EVERY_BUFFER : unwanted & RINGFENCE_EXPOSES_TOO_MUCH;
	int error;

	/* RTNL is taken ahead of the step, so that a wait for it can time out with nothing changed. */
	if ((empties || unwanted) && !rf_pause_begin(&attempt->pause))
		return -ETIMEDOUT;
	error = note_busy(attempt, rf_find_obstacle(frontend, forbidden));
	if (!error && empties)
		error = empty_all(attempt);
	error = error ?: drop_queues_and_send(attempt, step);
	if (error) {
		if (adopt(attempt, &from))
			attempt->stage = ADRIFT;
		return error;
	}
	error = adopt(attempt, to);
	if (step == RINGFENCE_SWITCH_COMMIT)
		attempt->stage = error ? HOST_ALONE : COMMITTED;
	else
		attempt->stage = error ? ADRIFT : UNDONE;
	if (!error && !empties && unwanted)
		error = note_busy(attempt,
				  rf_drain(frontend, unwanted, forbidden, &attempt->pause));
	return error;
}

static void resume(struct attempt *attempt)
{
	rf_resume_nics(&attempt->pause);
	rf_sweep_and_report(attempt->frontend, false);
	attempt->paused_us += rf_await_links(&attempt->pause);
}

/* Returns false if the offer has to be turned down. */
static bool go_ahead(struct attempt *attempt)
{
	struct rf_settings target;

	if (rf_settings_read(&target, &attempt->offer))
		return false;
	/* The offer has the RAM that there was at HELLO. */
	target.ram_pages = attempt->frontend->settings.ram_pages;
	if (cross(attempt, &target, RINGFENCE_SWITCH_COMMIT) || try_nics(attempt))
		return false;
	resume(attempt);
	return !send_step(attempt, RINGFENCE_SWITCH_END, attempt->paused_us);
}

static void go_back(struct attempt *attempt, const struct rf_settings *old)
{
	struct rf_switcher *switcher = attempt->switcher;

	if (attempt->stage == COMMITTED || attempt->stage == HOST_ALONE) {
		cross(attempt, old, RINGFENCE_SWITCH_UNDO);
		/* With no way back, the new policy stays, if the host finds that it can. */
		if (attempt->stage != UNDONE)
			attempt->busy = NULL;
	}
	resume(attempt);
	if (attempt->stage == HOST_ALONE || attempt->stage == ADRIFT) {
		dev_err(&attempt->frontend->transport.vdev->dev,
			"cannot start the host's policy, so the switch stays open until a reboot\n");
		return;
	}
	if (attempt->busy)
		switcher->last_step = step_of(attempt, RINGFENCE_SWITCH_BUSY,
					      rf_endpoint_id(attempt->busy->devices[0]));
	else
		switcher->last_step = step_of(attempt, RINGFENCE_SWITCH_END, attempt->paused_us);
	rf_finish_switch(switcher);
}

void rf_finish_switch(struct rf_switcher *switcher)
{
	struct rf_frontend *frontend = switcher->frontend;
	struct ringfence_switch *request = &switcher->last_step;
	int error;

	lockdep_assert_held(&frontend->groups_lock);
	if (!request->type)
		return;
	error = rf_request(&frontend->transport, request, sizeof(*request), NULL,
			   sizeof(struct ringfence_policy));
	if (!error || error == -ENODEV)
		request->type = 0;
}

static void run(struct attempt *attempt)
{
	struct rf_frontend *frontend = attempt->frontend;
	struct rf_settings old;

	guard(mutex)(&frontend->groups_lock);
	old = frontend->settings;
	/* This comes after the lock, because the offer may have timed out while that was awaited. */
	if (send_step(attempt, RINGFENCE_SWITCH_BEGIN, 0))
		return;
	if (!go_ahead(attempt))
		go_back(attempt, &old);
	dev_info(&frontend->transport.vdev->dev, "policy %s\n", frontend->settings.policy->name);
	/* The idle time may be shorter now. */
	mod_delayed_work(rf_workqueue, &attempt->switcher->upkeep, 0);
}

void rf_follow_offer(struct work_struct *work)
{
	struct attempt *attempt = kzalloc(sizeof(*attempt), GFP_KERNEL);
	__le32 offered;

	if (!attempt)
		return;
	attempt->switcher = container_of(work, struct rf_switcher, follow_offer);
	attempt->frontend = attempt->switcher->frontend;
	virtio_cread_bytes(attempt->frontend->transport.vdev,
			   RINGFENCE_CONFIG_OFFSET + offsetof(struct ringfence_config, offered),
			   &offered, sizeof(offered));
	attempt->generation = le32_to_cpu(offered);
	if (attempt->generation)
		run(attempt);
	else
		rf_traffic_read(attempt->frontend);
	kfree(attempt);
}
