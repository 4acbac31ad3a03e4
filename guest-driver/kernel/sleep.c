// SPDX-License-Identifier: GPL-2.0
/*
 * Suspend and hibernation. Both reset the device, and the guest may wake in another tenant, while
 * drivers keep buffers mapped. To record those would cost every map, so the host lists them
 * before the reset, and they are sent again afterwards.
 */
#include "../core/map.h"
#include "../core/map_queue.h"
#include "instance.h"

/* What a group's devices have to find again. */
struct rf_keepsake {
	struct iommu_domain *user_domain;
	/* Unmaps lag meanwhile, so no device stays one. Not every driver asks for it again. */
	DECLARE_BITMAP(masters, RF_MAX_DEVICES);
	/* Whether the host has not taken the maps again. */
	bool is_lost;
	u32 room, nr_maps;
	atomic_t nr_unmaps;
	/* The maps, and from `room` on the unmaps that have come since. */
	struct ringfence_op ops[];
};

struct listing {
	__le32 count, mappings;
	struct ringfence_op ops[RINGFENCE_SLEEP_OPS];
};

static_assert(offsetof(struct listing, ops) == sizeof(struct ringfence_sleep_reply));

/* Each unmap ends a mapping, so there is room for all. */
static bool keep_unmap(struct rf_keepsake *keepsake, const struct ringfence_op *op)
{
	int at;

	if (!keepsake)
		return true;
	at = atomic_fetch_add_unless(&keepsake->nr_unmaps, 1, keepsake->room);
	if (at < keepsake->room)
		keepsake->ops[keepsake->room + at] = *op;
	return at < keepsake->room;
}

static struct rf_keepsake *keepsake_of(struct rf_link *link, u32 id)
{
	for (struct rf_domain *domain = smp_load_acquire(&link->domains); domain;
	     domain = smp_load_acquire(&domain->next))
		if (domain->id == id)
			return container_of(domain, struct rf_group, domain)->keepsake;
	return NULL;
}

/* A host that was reset lets the devices reach nothing, so only what would give them more fails. */
void rf_answer_alone(struct rf_lane *lane)
{
	struct rf_keepsake *keepsake = keepsake_of(lane->link,
						   le32_to_cpu(lane->request.head.domain));
	unsigned int done;

	for (done = 0; done < lane->count; done++) {
		const struct ringfence_op *op = &lane->request.ops[done];

		if (op->type == RINGFENCE_OP_UNMAP ? !keep_unmap(keepsake, op) :
		    op->type != RINGFENCE_OP_REVOKE && op->pages)
			break;
	}
	lane->reply.body.done = cpu_to_le32(done);
}

static int list(struct rf_group *group, u64 from_address, struct listing *listing)
{
	struct ringfence_sleep request = {
		.type = cpu_to_le32(RINGFENCE_T_SLEEP),
		.domain = cpu_to_le32(group->domain.id),
		.from_address = cpu_to_le64(from_address),
	};

	return rf_request(&group->frontend->transport, &request, sizeof(request), listing, sizeof(*listing));
}

/* Closes the domain, so that its mappings can only become fewer. */
static int make_keepsake(struct rf_group *group, struct listing *listing)
{
	struct rf_keepsake *keepsake;
	int error;

	rf_map_queues_destroy(&group->domain);
	rf_domain_close(&group->domain);
	/* What is idle could be too much for the tenant that the guest wakes in. */
	rcu_read_lock();
	rf_reclaim(&group->frontend->transport.link);
	rcu_read_unlock();
	error = list(group, 0, listing);
	if (error)
		return error;
	keepsake = kvzalloc(struct_size(keepsake, ops, 2UL * le32_to_cpu(listing->mappings)),
			    GFP_KERNEL);
	if (!keepsake)
		return -ENOMEM;
	keepsake->room = le32_to_cpu(listing->mappings);
	for (unsigned int i = 0; i < group->nr_devices; i++) {
		u16 command;

		pci_read_config_word(group->devices[i], PCI_COMMAND, &command);
		/* Only a bus master is touched, or the PCI core would forget that a device is to be one again. */
		if (command & PCI_COMMAND_MASTER) {
			__set_bit(i, keepsake->masters);
			pci_clear_master(group->devices[i]);
		}
	}
	group->keepsake = keepsake;
	return 0;
}

static int keep_maps(struct rf_group *group, struct listing *listing)
{
	struct rf_keepsake *keepsake = group->keepsake;
	u64 from_address = 0;

	for (;;) {
		int error = list(group, from_address, listing);
		u32 count = le32_to_cpu(listing->count);

		if (error || !count)
			return error;
		if (count > RINGFENCE_SLEEP_OPS || count > keepsake->room - keepsake->nr_maps)
			return -EIO;
		memcpy(&keepsake->ops[keepsake->nr_maps], listing->ops, count * sizeof(*listing->ops));
		keepsake->nr_maps += count;
		from_address = le64_to_cpu(listing->ops[count - 1].address) + 1;
	}
}

static int send(struct rf_group *group, const struct ringfence_op *ops, u32 count)
{
	struct {
		struct ringfence_batch head;
		struct ringfence_op ops[RINGFENCE_SLEEP_OPS];
	} *batch = kzalloc(sizeof(*batch), GFP_KERNEL | __GFP_NOFAIL);
	int error = 0;

	batch->head.type = cpu_to_le32(RINGFENCE_T_BATCH);
	batch->head.domain = cpu_to_le32(group->domain.id);
	for (u32 done = 0, part; done < count && !error; done += part) {
		part = min_t(u32, count - done, RINGFENCE_SLEEP_OPS);
		batch->head.count = cpu_to_le32(part);
		memcpy(batch->ops, ops + done, part * sizeof(*ops));
		error = rf_request(&group->frontend->transport, batch, sizeof(*batch), NULL,
				   sizeof(struct ringfence_batch_reply));
	}
	kfree(batch);
	return error;
}

/* The lanes must not be cut off. `unfit` is the exposure that the host's policy has no place for. */
static void reopen(struct rf_group *group, u32 unfit, bool was_reset)
{
	struct rf_keepsake *keepsake = group->keepsake;
	long dropped;

	if (keepsake && unfit != RF_EVERY_BUFFER &&
	    send(group, keepsake->ops + keepsake->room, atomic_read(&keepsake->nr_unmaps)))
		unfit = RF_EVERY_BUFFER;
	dropped = rf_domain_drop(&group->domain, unfit);
	if (was_reset && rf_domain_wake(&group->domain))
		dropped += rf_domain_drop(&group->domain, RF_EVERY_BUFFER);
	if (keepsake && keepsake->user_domain && rf_user_domain_join(keepsake->user_domain, group))
		dropped++;
	if (!group->is_lent)
		rf_group_start(group);
	if (dropped)
		pci_err(group->devices[0], "ringfence cannot map its buffers again under the %s policy; reload its driver\n",
			group->frontend->settings.policy->name);
	for (unsigned int i = 0; keepsake && i < group->nr_devices; i++)
		if (test_bit(i, keepsake->masters))
			pci_set_master(group->devices[i]);
	group->keepsake = NULL;
	kvfree(keepsake);
}

int rf_freeze(struct virtio_device *vdev)
{
	struct listing *listing = kzalloc(sizeof(*listing), GFP_KERNEL);
	struct rf_frontend *frontend = rf_frontend_of(vdev->priv);
	int error = listing ? 0 : -ENOMEM;
	struct rf_group *group;

	guard(mutex)(&frontend->groups_lock);
	rf_for_each_group(group, frontend)
		error = error ?: make_keepsake(group, listing);
	if (!error)
		rf_transport_cut_off(&frontend->transport, true);
	rf_for_each_group(group, frontend)
		error = error ?: keep_maps(group, listing);
	kfree(listing);
	if (error) {
		rf_transport_cut_off(&frontend->transport, false);
		rf_for_each_group(group, frontend)
			reopen(group, 0, false);
		return error;
	}

	rf_for_each_group(group, frontend) {
		group->keepsake->user_domain = group->user_domain;
		if (group->user_domain)
			rf_user_domain_leave(group);
		group->holdings = (struct ringfence_holdings) {};
	}
	rf_transport_stop(&frontend->transport);
	return 0;
}

int rf_restore(struct virtio_device *vdev)
{
	struct rf_frontend *frontend = rf_frontend_of(vdev->priv);
	struct rf_settings settings;
	struct rf_group *group;
	bool changes_kind;
	int error;

	guard(mutex)(&frontend->groups_lock);
	error = rf_greet(&frontend->transport, &settings);
	if (error)
		return error;
	changes_kind = settings.policy->host_maps != frontend->settings.policy->host_maps;
	settings.ram_pages = frontend->settings.ram_pages;
	frontend->settings = settings;

	rf_for_each_group(group, frontend) {
		struct rf_keepsake *keepsake = group->keepsake;

		keepsake->is_lost = rf_group_move(group, group->host_domain) || changes_kind ||
				    send(group, keepsake->ops, keepsake->nr_maps);
	}
	rf_transport_cut_off(&frontend->transport, false);
	rf_for_each_group(group, frontend) {
		reopen(group, group->keepsake->is_lost ? RF_EVERY_BUFFER :
			      RINGFENCE_EXPOSES_TOO_MUCH & ~rf_settings_exposure(&settings), true);
		rf_drivers_report(group, true);
	}
	rf_sweep_and_report(frontend, false);
	rf_memory_wake(&rf_instance_of(vdev)->memory);
	return 0;
}
