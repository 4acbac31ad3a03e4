// SPDX-License-Identifier: GPL-2.0
/* Asking the host about a PCI device, and attaching it to its group's domain. */
#include <linux/virtio_config.h>

#include "../../core/map_queue.h"
#include "groups.h"

struct description {
	u32 group, queued_access;
	struct rf_geometry geometry;
};

u32 rf_endpoint_id(struct pci_dev *pdev)
{
	return pci_domain_nr(pdev->bus) << 16 | pci_dev_id(pdev);
}

static int add_property(struct description *description, u16 type, const void *property)
{
	const struct virtio_iommu_probe_resv_mem *hole = property;
	const struct ringfence_probe_group *group = property;
	struct rf_geometry *geometry = &description->geometry;

	if (type == RINGFENCE_PROBE_T_GROUP) {
		description->group = le32_to_cpu(group->group);
		description->queued_access = le32_to_cpu(group->queued_access);
	} else if (type == VIRTIO_IOMMU_PROBE_T_RESV_MEM) {
		if (geometry->nr_holes == RF_MAX_HOLES)
			return -E2BIG;
		geometry->holes[geometry->nr_holes].first = le64_to_cpu(hole->start) >> PAGE_SHIFT;
		geometry->holes[geometry->nr_holes++].last = le64_to_cpu(hole->end) >> PAGE_SHIFT;
	}
	return 0;
}

/* -ENODEV if the device is not ringfence's. */
static int describe(struct rf_frontend *frontend, struct pci_dev *pdev,
		    struct description *description)
{
	struct virtio_iommu_req_probe request = {
		.head.type = VIRTIO_IOMMU_T_PROBE,
		.endpoint = cpu_to_le32(rf_endpoint_id(pdev)),
	};
	struct virtio_iommu_probe_property *head;
	u64 first, last;
	u8 *properties;
	int error;
	u32 size;

	virtio_cread_le(frontend->transport.vdev, struct virtio_iommu_config, probe_size, &size);
	/* With slack, so that a property at the very end can be read whole. */
	properties = kzalloc(size + sizeof(struct virtio_iommu_probe_resv_mem), GFP_KERNEL);
	if (!properties)
		return -ENOMEM;

	memset(description, 0, sizeof(*description));
	error = rf_request(&frontend->transport, &request, sizeof(request), properties, size);
	for (u32 at = 0; !error && at < size; at += sizeof(*head) + le16_to_cpu(head->length)) {
		head = (void *)(properties + at);
		error = add_property(description,
				     le16_to_cpu(head->type) & VIRTIO_IOMMU_PROBE_T_MASK, head);
	}
	kfree(properties);
	if (error)
		return error;

	virtio_cread_le(frontend->transport.vdev, struct virtio_iommu_config, input_range.start, &first);
	virtio_cread_le(frontend->transport.vdev, struct virtio_iommu_config, input_range.end, &last);
	description->geometry.first = first >> PAGE_SHIFT;
	description->geometry.last = last >> PAGE_SHIFT;
	return 0;
}

bool rf_protects(struct rf_frontend *frontend, struct pci_dev *pdev)
{
	struct description description;

	return !describe(frontend, pdev, &description);
}

/* ATTACH and DETACH have the same layout. */
static int send_membership(struct rf_frontend *frontend, u8 type, u32 domain, struct pci_dev *pdev)
{
	struct virtio_iommu_req_attach request = {
		.head.type = type,
		.domain = cpu_to_le32(domain),
		.endpoint = cpu_to_le32(rf_endpoint_id(pdev)),
	};

	return rf_request(&frontend->transport, &request, offsetof(typeof(request), tail), NULL, 0);
}

int rf_group_move(struct rf_group *group, u32 host_domain)
{
	int error = 0;

	lockdep_assert_held(&group->frontend->groups_lock);
	for (unsigned int i = 0; i < group->nr_devices; i++)
		error = send_membership(group->frontend, VIRTIO_IOMMU_T_ATTACH, host_domain,
					group->devices[i]) ?: error;
	group->host_domain = host_domain;
	if (error)
		pci_err(group->devices[0], "the host refused to attach it; its log says why\n");
	return error;
}

/* Which doorbells the host traps depends on the policy, so it is asked each time. */
void rf_group_queue_maps(struct rf_group *group)
{
	struct description description;

	if (!group->domain.map_queues &&
	    !describe(group->frontend, group->devices[0], &description) && description.queued_access)
		rf_map_queues_create(&group->domain);
}

int rf_group_start(struct rf_group *group)
{
	struct rf_settings *settings = &group->frontend->settings;
	int error = rf_domain_prepare(&group->domain, settings);

	if (error) {
		pci_err(group->devices[0],
			"ringfence cannot start the %s policy (%d), so DMA stays blocked\n",
			settings->policy->name, error);
		rf_domain_drop(&group->domain, RF_EVERY_BUFFER);
		return error;
	}
	rf_domain_adopt(&group->domain, settings);
	rf_group_queue_maps(group);
	return 0;
}

static struct rf_group *find_group(struct rf_frontend *frontend, u32 number)
{
	struct rf_group *group;

	lockdep_assert_held(&frontend->groups_lock);
	rf_for_each_group(group, frontend)
		if (group->domain.id == number)
			return group;
	return NULL;
}

static struct rf_group *create_group(struct rf_frontend *frontend, struct pci_dev *pdev,
				     const struct description *description)
{
	struct rf_group *group = kzalloc(sizeof(*group), GFP_KERNEL);
	int error;

	if (!group)
		return ERR_PTR(-ENOMEM);
	group->frontend = frontend;
	group->host_domain = description->group;
	group->devices[0] = pdev;
	error = rf_domain_init(&group->domain, &frontend->transport.link, description->group,
			       &description->geometry, &frontend->settings);
	if (error)
		goto free_group;
	error = rf_group_start(group);
	if (error)
		goto destroy_domain;
	group->iommu_group = iommu_group_alloc();
	error = PTR_ERR_OR_ZERO(group->iommu_group);
	if (error)
		goto destroy_domain;
	list_add(&group->node, &frontend->groups);
	return group;

destroy_domain:
	rf_domain_destroy(&group->domain);
free_group:
	kfree(group);
	return ERR_PTR(error);
}

static struct rf_group *join_group(struct rf_frontend *frontend, struct pci_dev *pdev)
{
	struct description description;
	struct rf_group *group;
	int error;

	error = describe(frontend, pdev, &description);
	if (error)
		return ERR_PTR(error);
	group = find_group(frontend, description.group);
	error = send_membership(frontend, VIRTIO_IOMMU_T_ATTACH,
				group ? group->host_domain : description.group, pdev);
	if (error)
		return ERR_PTR(error);

	group = group ?: create_group(frontend, pdev, &description);
	if (IS_ERR(group)) {
		pci_err(pdev, "ringfence cannot set up its domain (%pe), so DMA stays blocked\n",
			group);
		send_membership(frontend, VIRTIO_IOMMU_T_DETACH, description.group, pdev);
	} else {
		group->devices[group->nr_devices++] = pdev;
	}
	return group;
}

int rf_endpoint_attach(struct rf_frontend *frontend, struct pci_dev *pdev)
{
	struct rf_device *device = kzalloc(sizeof(*device), GFP_KERNEL);
	struct rf_group *group;

	guard(mutex)(&frontend->groups_lock);
	group = device ? join_group(frontend, pdev) : ERR_PTR(-ENOMEM);
	if (IS_ERR(group)) {
		kfree(device);
		return PTR_ERR(group);
	}
	device->group = group;
	device->is_reported = true;
	rf_forgotten_init(&device->forgotten);
	dev_iommu_priv_set(&pdev->dev, device);
	rf_tell_of_syncs(&group->domain);
	return 0;
}

void rf_endpoint_detach(struct pci_dev *pdev)
{
	struct rf_group *group = rf_group_of(&pdev->dev);
	struct rf_frontend *frontend = group->frontend;
	u32 domain;

	guard(mutex)(&frontend->groups_lock);
	if (group->nr_devices == 1 && group->user_domain)
		rf_user_domain_leave(group);
	domain = group->host_domain;
	rf_set_skips_syncs(&pdev->dev, false);
	for (unsigned int i = 0; i < group->nr_devices; i++)
		if (group->devices[i] == pdev)
			group->devices[i] = group->devices[group->nr_devices - 1];
	if (!--group->nr_devices) {
		list_del(&group->node);
		rf_domain_destroy(&group->domain);
		iommu_group_put(group->iommu_group);
		kvfree(group->keepsake);
		kfree(group);
	}
	send_membership(frontend, VIRTIO_IOMMU_T_DETACH, domain, pdev);
	kfree(rf_device_of(&pdev->dev));
}
