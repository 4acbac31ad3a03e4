// SPDX-License-Identifier: GPL-2.0
/* Following the host to another policy. docs/protocol.md has the steps. */
#include <linux/delay.h>
#include <linux/rtnetlink.h>
#include <linux/virtio_config.h>

#include "../core/policy.h"
#include "frontend.h"

/* For transfers that are under way when a group closes. */
#define DRAIN_PATIENCE (HZ / 2)

#define for_each_group(group, attempt) list_for_each_entry(group, &(attempt)->frontend->groups, node)

struct attempt {
	struct rf_frontend *frontend;
	u32 generation;
	struct ringfence_policy target;
	struct rf_pause pause;
};

static int send_step(struct attempt *attempt, u32 step, u64 value)
{
	struct ringfence_switch request = {
		.type = cpu_to_le32(RINGFENCE_T_SWITCH),
		.generation = cpu_to_le32(attempt->generation),
		.step = cpu_to_le32(step),
		.value = cpu_to_le64(value),
	};
	struct ringfence_policy unused;

	return rf_request(attempt->frontend, &request, sizeof(request),
			  step == RINGFENCE_SWITCH_BEGIN ? &attempt->target : &unused, sizeof(unused));
}

static bool holds_memory(struct attempt *attempt, struct rf_group *group)
{
	long buffers = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		buffers += READ_ONCE(*per_cpu_ptr(group->buffers, cpu));
	/* A grant cannot become a mapping, nor a mapping a grant. */
	if (group->domain.grants || attempt->target.id == RINGFENCE_POLICY_SOFTWARE)
		buffers += atomic_read(&group->domain.coherent_pages);
	return buffers;
}

/* False if the group's drivers keep some of their memory mapped. */
static bool drain(struct attempt *attempt, struct rf_group *group)
{
	unsigned long deadline = jiffies + DRAIN_PATIENCE;

	if (group->phase == RF_EMPTY)
		return !group->is_lent;
	rf_group_enter_phase(group, RF_CLOSED);
	while (holds_memory(attempt, group)) {
		if (time_after(jiffies, deadline))
			return false;
		msleep(20);
	}
	rf_group_enter_phase(group, RF_EMPTY);
	return true;
}

/* Returns a group that cannot be drained, if there is one. */
static struct rf_group *drain_all(struct attempt *attempt, bool with_nics)
{
	struct rf_group *group;

	for_each_group(group, attempt)
		if ((with_nics || !rf_has_running_nic(group)) && !drain(attempt, group))
			return group;
	return NULL;
}

static struct rf_group *pause_and_drain(struct attempt *attempt)
{
	/* The other devices first, so that their refusal costs no NIC its link. */
	struct rf_group *group = drain_all(attempt, false);

	if (group)
		return group;
	for_each_group(group, attempt)
		for (unsigned int i = 0; i < group->nr_devices; i++)
			rf_pause_nics(&attempt->pause, group->devices[i]);
	return drain_all(attempt, true);
}

/* Stops every domain, and asks the host to take this step. */
static int stop_and_send(struct attempt *attempt, u32 step)
{
	struct rf_group *group;
	u64 coherent_pages = 0;

	for_each_group(group, attempt) {
		rf_group_stop(group);
		coherent_pages += atomic_read(&group->domain.coherent_pages);
	}
	return send_step(attempt, step, coherent_pages);
}

static int start_all(struct attempt *attempt)
{
	struct rf_group *group;
	int error = 0;

	for_each_group(group, attempt)
		error = error ?: rf_group_start(group);
	return error;
}

static u64 failed_maps(struct rf_link *link)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(per_cpu_ptr(link->counters, cpu)->failures);
	return sum;
}

/* Whether the NICs open and fill their rings. If not, they are stopped again. */
static bool nics_fit(struct attempt *attempt)
{
	u64 failed = failed_maps(&attempt->frontend->link);
	struct rf_group *group;

	for_each_group(group, attempt)
		if (rf_has_running_nic(group))
			smp_store_release(&group->phase, RF_OPEN);
	if (!rf_open_nics(&attempt->pause) && failed_maps(&attempt->frontend->link) == failed)
		return true;
	rf_stop_nics(&attempt->pause);
	/* There is no way back past a groupmate that has mapped something meanwhile. */
	return drain_all(attempt, true);
}

/* False if the domains run under neither policy. */
static bool change_policy(struct attempt *attempt)
{
	struct rf_link *link = &attempt->frontend->link;
	struct rf_settings old = link->settings;

	if (!stop_and_send(attempt, RINGFENCE_SWITCH_COMMIT)) {
		if (!rf_link_set_policy(link, &attempt->target) && !start_all(attempt) &&
		    nics_fit(attempt))
			return true;
		if (stop_and_send(attempt, RINGFENCE_SWITCH_UNDO))
			return false;
		link->settings = old;
	}
	return !start_all(attempt);
}

static void run(struct attempt *attempt)
{
	struct rf_frontend *frontend = attempt->frontend;
	struct rf_group *group, *busy;
	ktime_t start;
	bool working;

	mutex_lock(&frontend->groups_lock);
	rtnl_lock();
	/* After the locks, because the offer may have timed out while they were awaited. */
	if (send_step(attempt, RINGFENCE_SWITCH_BEGIN, 0)) {
		rtnl_unlock();
		mutex_unlock(&frontend->groups_lock);
		return;
	}
	start = ktime_get();
	busy = pause_and_drain(attempt);
	working = busy || change_policy(attempt);
	for_each_group(group, attempt)
		if (working && group->domain.allocator)
			smp_store_release(&group->phase, RF_OPEN);
	rf_resume_nics(&attempt->pause);
	if (busy)
		send_step(attempt, RINGFENCE_SWITCH_BUSY, rf_endpoint_id(busy->devices[0]));
	rtnl_unlock();
	mutex_unlock(&frontend->groups_lock);

	rf_await_links(&attempt->pause);
	if (!working) {
		dev_err(&frontend->vdev->dev, "no policy could be started, so DMA stays blocked\n");
		return;
	}
	send_step(attempt, RINGFENCE_SWITCH_END, ktime_us_delta(ktime_get(), start));
	dev_info(&frontend->vdev->dev, "policy %s\n", frontend->link.settings.policy->name);
}

void rf_follow_offer(struct work_struct *work)
{
	struct attempt *attempt = kzalloc(sizeof(*attempt), GFP_KERNEL);
	__le32 offered;

	if (!attempt)
		return;
	attempt->frontend = container_of(work, struct rf_frontend, follow_offer);
	virtio_cread_bytes(attempt->frontend->vdev,
			   RINGFENCE_CONFIG_OFFSET + offsetof(struct ringfence_config, offered),
			   &offered, sizeof(offered));
	attempt->generation = le32_to_cpu(offered);
	if (attempt->generation)
		run(attempt);
	kfree(attempt);
}
