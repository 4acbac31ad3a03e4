// SPDX-License-Identifier: GPL-2.0
/*
 * Address spaces that VFIO manages for drivers in user space. Each is a plain virtio-iommu domain,
 * whatever the policy. The host forgets a domain without endpoints, so its mappings are kept here
 * too, and sent again when it gets one.
 */
#include <linux/interval_tree.h>
#include <linux/module.h>
#include <linux/virtio_config.h>

#include "groups.h"

struct user_domain {
	struct iommu_domain iommu;
	u32 id;
	/* Covers what follows. Taken after groups_lock and before control_lock. */
	struct mutex lock;
	/* This is set while a group is attached. */
	struct rf_frontend *frontend;
	unsigned int nr_groups;
	struct rb_root_cached mappings;
};

struct mapping {
	struct interval_tree_node addresses;
	phys_addr_t phys;
	u32 access;
};

static DEFINE_IDA(ids);

static struct user_domain *to_user(struct iommu_domain *domain)
{
	return container_of(domain, struct user_domain, iommu);
}

static struct mapping *first_mapping(struct user_domain *user, unsigned long first,
				     unsigned long last)
{
	struct interval_tree_node *node = interval_tree_iter_first(&user->mappings, first, last);

	return node ? container_of(node, struct mapping, addresses) : NULL;
}

static int send_map(struct user_domain *user, const struct mapping *mapping)
{
	struct virtio_iommu_req_map request = {
		.head.type = VIRTIO_IOMMU_T_MAP,
		.domain = cpu_to_le32(user->id),
		.virt_start = cpu_to_le64(mapping->addresses.start),
		.virt_end = cpu_to_le64(mapping->addresses.last),
		.phys_start = cpu_to_le64(mapping->phys),
		.flags = cpu_to_le32(mapping->access),
	};

	if (!user->frontend)
		return 0;
	return rf_request(&user->frontend->transport, &request, offsetof(typeof(request), tail), NULL, 0);
}

static int send_unmap(struct user_domain *user, const struct mapping *mapping)
{
	struct virtio_iommu_req_unmap request = {
		.head.type = VIRTIO_IOMMU_T_UNMAP,
		.domain = cpu_to_le32(user->id),
		.virt_start = cpu_to_le64(mapping->addresses.start),
		.virt_end = cpu_to_le64(mapping->addresses.last),
	};

	if (!user->frontend)
		return 0;
	return rf_request(&user->frontend->transport, &request, offsetof(typeof(request), tail), NULL, 0);
}

static int map_pages(struct iommu_domain *domain, unsigned long address, phys_addr_t phys,
		     size_t page_size, size_t count, int prot, gfp_t gfp, size_t *mapped)
{
	struct user_domain *user = to_user(domain);
	struct mapping *mapping;
	int error;

	/* VFIO and iommufd may always sleep. */
	if (!gfpflags_allow_blocking(gfp))
		return -EOPNOTSUPP;
	mapping = kzalloc(sizeof(*mapping), gfp);
	if (!mapping)
		return -ENOMEM;
	mapping->addresses.start = address;
	mapping->addresses.last = address + page_size * count - 1;
	mapping->phys = phys;
	mapping->access = (prot & IOMMU_READ ? VIRTIO_IOMMU_MAP_F_READ : 0) |
			  (prot & IOMMU_WRITE ? VIRTIO_IOMMU_MAP_F_WRITE : 0);

	guard(mutex)(&user->lock);
	error = first_mapping(user, address, mapping->addresses.last) ? -EEXIST :
		send_map(user, mapping);
	if (error) {
		kfree(mapping);
		return error;
	}
	interval_tree_insert(&mapping->addresses, &user->mappings);
	*mapped = page_size * count;
	return 0;
}

/* The host cannot split a mapping, so the one that starts here goes whole. The core allows that. */
static size_t unmap_pages(struct iommu_domain *domain, unsigned long address, size_t page_size,
			  size_t count, struct iommu_iotlb_gather *gather)
{
	struct user_domain *user = to_user(domain);
	struct mapping *mapping;
	size_t size;

	guard(mutex)(&user->lock);
	mapping = first_mapping(user, address, address);
	if (!mapping || mapping->addresses.start != address)
		return 0;
	/* A host that fails an unmap halts all DMA, so the mapping is of no use either way. */
	if (send_unmap(user, mapping))
		pr_err_ratelimited("ringfence: the host failed an unmap\n");
	size = mapping->addresses.last - address + 1;
	interval_tree_remove(&mapping->addresses, &user->mappings);
	kfree(mapping);
	return size;
}

static phys_addr_t iova_to_phys(struct iommu_domain *domain, dma_addr_t address)
{
	struct user_domain *user = to_user(domain);
	struct mapping *mapping;

	guard(mutex)(&user->lock);
	mapping = first_mapping(user, address, address);
	return mapping ? mapping->phys + (address - mapping->addresses.start) : 0;
}

static int replay(struct user_domain *user)
{
	struct interval_tree_node *node = interval_tree_iter_first(&user->mappings, 0, ULONG_MAX);
	int error = 0;

	for (; node && !error; node = interval_tree_iter_next(node, 0, ULONG_MAX))
		error = send_map(user, container_of(node, struct mapping, addresses));
	return error;
}

void rf_user_domain_leave(struct rf_group *group)
{
	struct user_domain *user = to_user(group->user_domain);

	guard(mutex)(&user->lock);
	rf_group_move(group, RF_EMPTY_DOMAIN);
	group->user_domain = NULL;
	if (!--user->nr_groups)
		user->frontend = NULL;
}

static int join(struct user_domain *user, struct rf_group *group)
{
	int error;

	guard(mutex)(&user->lock);
	group->user_domain = &user->iommu;
	user->frontend = group->frontend;
	error = rf_group_move(group, user->id);
	return user->nr_groups++ ? error : error ?: replay(user);
}

int rf_user_domain_join(struct iommu_domain *domain, struct rf_group *group)
{
	int error = join(to_user(domain), group);

	if (error)
		rf_user_domain_leave(group);
	return error;
}

static int attach(RF_ATTACHMENT)
{
	struct rf_group *group = rf_group_of(dev);

	guard(mutex)(&group->frontend->groups_lock);
	if (group->user_domain == domain)
		return 0;
	if (group->frontend->settings.policy->host_maps) {
		dev_err(dev, "ringfence: the %s policy needs a grant for each buffer, which a driver in user space cannot give; switch the tenant to another policy\n",
			group->frontend->settings.policy->name);
		return -EOPNOTSUPP;
	}
	rf_group_lend(group);
	return rf_user_domain_join(domain, group);
}

static void free_domain(struct iommu_domain *domain)
{
	struct user_domain *user = to_user(domain);
	struct mapping *mapping;

	while ((mapping = first_mapping(user, 0, ULONG_MAX))) {
		interval_tree_remove(&mapping->addresses, &user->mappings);
		kfree(mapping);
	}
	ida_free(&ids, user->id);
	kfree(user);
	module_put(THIS_MODULE);
}

static const struct iommu_domain_ops user_domain_ops = {
	.attach_dev = attach,
	.map_pages = map_pages,
	.unmap_pages = unmap_pages,
	.iova_to_phys = iova_to_phys,
	.free = free_domain,
};

struct iommu_domain *rf_user_domain_create(struct rf_frontend *frontend)
{
	struct user_domain *user = kzalloc(sizeof(*user), GFP_KERNEL);
	int id = user ? ida_alloc_min(&ids, RF_FIRST_USER_DOMAIN, GFP_KERNEL) : -ENOMEM;
	u64 first, last, page_sizes;

	if (id < 0) {
		kfree(user);
		return NULL;
	}
	virtio_cread_le(frontend->transport.vdev, struct virtio_iommu_config, input_range.start, &first);
	virtio_cread_le(frontend->transport.vdev, struct virtio_iommu_config, input_range.end, &last);
	virtio_cread_le(frontend->transport.vdev, struct virtio_iommu_config, page_size_mask, &page_sizes);
	user->id = id;
	user->iommu.ops = &user_domain_ops;
	user->iommu.pgsize_bitmap = page_sizes;
	user->iommu.geometry = (struct iommu_domain_geometry) { first, last, true };
	mutex_init(&user->lock);
	user->mappings = RB_ROOT_CACHED;
	/* iommufd lets a domain outlast its devices. */
	__module_get(THIS_MODULE);
	return &user->iommu;
}
