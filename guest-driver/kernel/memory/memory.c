// SPDX-License-Identifier: GPL-2.0
/* The MEMORY request, and following its reply. */
#include <linux/crash_dump.h>
#include <linux/oom.h>

#include "../../core/map.h"
#include "memory.h"

/* The time before a balloon that found no pages tries again. */
#define RETRY_DELAY HZ

static int exchange(struct rf_memory *memory, const struct rf_range *ranges, unsigned int count,
		    struct ringfence_memory_reply *reply)
{
	struct {
		struct ringfence_memory head;
		struct ringfence_memory_range ranges[RINGFENCE_MEMORY_RANGES];
	} request = { .head = {
		.type = cpu_to_le32(RINGFENCE_T_MEMORY),
		.count = cpu_to_le32(count),
		.flags = cpu_to_le32(READ_ONCE(memory->is_reporting) ? RINGFENCE_MEMORY_F_REPORT : 0),
		.balloon_pages = cpu_to_le64(atomic64_read(&memory->balloon.pages)),
	} };

	for (unsigned int i = 0; i < count; i++) {
		request.ranges[i].phys = cpu_to_le64(PFN_PHYS(ranges[i].first));
		request.ranges[i].pages = cpu_to_le32(ranges[i].pages);
	}
	return rf_request(&memory->frontend->transport, &request, sizeof(request), reply, sizeof(*reply));
}

int rf_give_back(struct rf_memory *memory, const struct rf_range *ranges, unsigned int count)
{
	/* The host keeps any page that a device can still reach. */
	rcu_read_lock();
	rf_forget(&memory->frontend->transport.link, ranges, count);
	rcu_read_unlock();
	return exchange(memory, ranges, count, NULL);
}

static void follow_added_ram(struct rf_frontend *frontend, u64 ram_pages)
{
	struct rf_group *group;

	guard(mutex)(&frontend->groups_lock);
	if (ram_pages <= frontend->settings.ram_pages)
		return;
	frontend->settings.ram_pages = ram_pages;
	rf_for_each_group(group, frontend)
		if (rf_domain_grow(&group->domain, ram_pages))
			pci_warn(group->devices[0],
				 "ringfence maps some of the added RAM buffer by buffer; the host's log may say why\n");
}

static void follow(struct work_struct *work)
{
	struct rf_memory *memory = container_of(work, struct rf_memory, follow.work);
	bool was_reporting = memory->is_reporting;
	struct ringfence_memory_reply reply;
	u64 held, wanted;
	u32 flags;

	if (!READ_ONCE(memory->is_running))
		return;
	if (READ_ONCE(memory->has_woken)) {
		WRITE_ONCE(memory->has_woken, false);
		rf_balloon_empty(&memory->balloon);
		rf_reporting_set(memory, false);
		was_reporting = false;
	}
	held = atomic64_read(&memory->balloon.pages);
	if (exchange(memory, NULL, 0, &reply))
		return;
	flags = le32_to_cpu(reply.flags);
	/* kdump's kernel has only its own small part of RAM, and the size was meant for all of it. */
	wanted = is_kdump_kernel() ? 0 : le64_to_cpu(reply.balloon_pages);
	if (wanted && !RF_CAN_BALLOON) {
		pr_warn_once("ringfence: to give memory back, this kernel needs CONFIG_VIRTIO_BALLOON\n");
		wanted = 0;
	}
	follow_added_ram(memory->frontend, PHYS_PFN(le64_to_cpu(reply.ram_end)));
	rf_balloon_deflate_on_oom(&memory->balloon, flags & RINGFENCE_MEMORY_F_DEFLATE_ON_OOM);
	rf_reporting_set(memory, flags & RINGFENCE_MEMORY_F_REPORT);

	/* The next round tells the host what has changed. */
	if (held != wanted)
		queue_delayed_work(rf_workqueue, &memory->follow,
				   rf_balloon_step(&memory->balloon, wanted) ? 0 : RETRY_DELAY);
	else if (memory->is_reporting != was_reporting)
		rf_memory_ask(memory);
}

void rf_memory_ask(struct rf_memory *memory)
{
	mod_delayed_work(rf_workqueue, &memory->follow, 0);
}

void rf_memory_wake(struct rf_memory *memory)
{
	WRITE_ONCE(memory->has_woken, true);
	rf_memory_ask(memory);
}

void rf_memory_init(struct rf_memory *memory, struct rf_frontend *frontend)
{
	memory->frontend = frontend;
	INIT_DELAYED_WORK(&memory->follow, follow);
	rf_balloon_init(&memory->balloon);
}

void rf_memory_start(struct rf_memory *memory)
{
	register_oom_notifier(&memory->balloon.on_oom);
	WRITE_ONCE(memory->is_running, true);
	/* The host takes a resize only once it has heard from us, and one may follow the probe at once. */
	exchange(memory, NULL, 0, NULL);
	rf_memory_ask(memory);
}

void rf_memory_stop(struct rf_memory *memory)
{
	WRITE_ONCE(memory->is_running, false);
	unregister_oom_notifier(&memory->balloon.on_oom);
	cancel_delayed_work_sync(&memory->follow);
	rf_reporting_set(memory, false);
	rf_balloon_empty(&memory->balloon);
}
