// SPDX-License-Identifier: GPL-2.0
/* The policy and the counters, as files of the virtio device. */
#include "instance.h"

static struct rf_frontend *frontend_of(struct device *dev)
{
	return rf_frontend_of(dev_to_virtio(dev)->priv);
}

static ssize_t show_sum(struct device *dev, struct device_attribute *attribute, char *text)
{
	size_t offset = (size_t)container_of(attribute, struct dev_ext_attribute, attr)->var;

	return sysfs_emit(text, "%llu\n", rf_counters_sum(&frontend_of(dev)->transport.link, offset));
}

static ssize_t policy_show(struct device *dev, struct device_attribute *attribute, char *text)
{
	return sysfs_emit(text, "%s\n", READ_ONCE(frontend_of(dev)->settings.policy)->name);
}
static DEVICE_ATTR_RO(policy);

#define COUNTERS(X) \
	X(maps_to_device, maps[0]) \
	X(maps_from_device, maps[1]) \
	X(maps_both_ways, maps[2]) \
	X(reuses_to_device, reuses[0]) \
	X(reuses_from_device, reuses[1]) \
	X(reuses_both_ways, reuses[2]) \
	X(unmaps, unmaps) \
	X(failures, failures) \
	X(exits, exits) \
	X(flushes, flushes) \
	X(flushed, flushed) \
	X(evictions, evictions) \
	X(evictions_when_idle, evictions_when_idle) \
	X(bytes_copied, bytes_copied) \
	X(take_backs, take_backs) \
	X(pool_misses, pool_misses) \
	X(pages_mapped, pages_mapped) \
	X(pages_unmapped, pages_unmapped) \
	X(in_place, in_place) \
	X(at_cap, at_cap) \
	X(out_of_addresses, out_of_addresses) \
	X(out_of_memory, out_of_memory)

#define DEFINE_COUNTER(name, field) \
	static struct dev_ext_attribute counter_##name = { \
		__ATTR(name, 0444, show_sum, NULL), \
		(void *)offsetof(struct ringfence_counters, field), \
	};
COUNTERS(DEFINE_COUNTER)

#define LIST_COUNTER(name, field) &counter_##name.attr.attr,
static struct attribute *attributes[] = {
	&dev_attr_policy.attr,
	COUNTERS(LIST_COUNTER)
	NULL
};

static const struct attribute_group group = { .name = KBUILD_MODNAME, .attrs = attributes };

const struct attribute_group *rf_attribute_groups[] = { &group, NULL };
