// SPDX-License-Identifier: GPL-2.0
/* The virtio driver: finds a ringfence device, agrees on a policy, and takes over its endpoints. */
#include <linux/module.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>

#include "../core/catalog.h"
#include "frontend.h"

static_assert(PAGE_SHIFT == RINGFENCE_PAGE_SHIFT);

/* Returns the number of lanes, or 0 if this is some other virtio-iommu, or too old a host. */
static unsigned int read_extension(struct rf_frontend *frontend)
{
	struct ringfence_config config;

	if (!virtio_has_feature(frontend->vdev, RINGFENCE_F_EXTENSION))
		return 0;
	virtio_cread_bytes(frontend->vdev, RINGFENCE_CONFIG_OFFSET, &config, sizeof(config));
	if (le32_to_cpu(config.magic) != RINGFENCE_MAGIC)
		return 0;
	if (le16_to_cpu(config.version) < RINGFENCE_VERSION) {
		dev_err(&frontend->vdev->dev,
			"the host has version %u of the protocol, and this needs %u; upgrade the host's ringfence\n",
			le16_to_cpu(config.version), RINGFENCE_VERSION);
		return 0;
	}
	frontend->viot = le32_to_cpu(config.flags) & RINGFENCE_CONFIG_F_VIOT;
	return min_t(unsigned int, le16_to_cpu(config.lanes), nr_cpu_ids);
}

static int agree_on_policy(struct rf_frontend *frontend)
{
	struct ringfence_hello hello = {
		.type = cpu_to_le32(RINGFENCE_T_HELLO),
		.version = cpu_to_le32(RINGFENCE_VERSION),
		.policies = cpu_to_le32(rf_policy_mask()),
		.flags = cpu_to_le32(RINGFENCE_HELLO_F_SWITCH | RINGFENCE_HELLO_F_IN_PLACE),
	};
	struct ringfence_policy policy;
	int error;

	error = rf_request(frontend, &hello, sizeof(hello), &policy, sizeof(policy)) ?:
		rf_settings_read(&frontend->settings, &policy);
	if (error)
		dev_err(&frontend->vdev->dev,
			"cannot run the host's policy, so DMA stays blocked; update ringfence.ko\n");
	return error;
}

static int ringfence_probe(struct virtio_device *vdev)
{
	struct rf_frontend *frontend = devm_kzalloc(&vdev->dev, sizeof(*frontend), GFP_KERNEL);
	unsigned int nr_lanes;
	int error;

	if (!frontend)
		return -ENOMEM;
	vdev->priv = frontend;
	frontend->vdev = vdev;
	mutex_init(&frontend->control_lock);
	mutex_init(&frontend->groups_lock);
	INIT_LIST_HEAD(&frontend->groups);
	INIT_WORK(&frontend->follow_offer, rf_follow_offer);
	INIT_DELAYED_WORK(&frontend->upkeep, rf_upkeep);
	INIT_DELAYED_WORK(&frontend->recover, rf_recover);

	nr_lanes = read_extension(frontend);
	if (!nr_lanes)
		return -ENODEV;
	error = rf_link_init(&frontend->link, nr_lanes);
	if (error)
		return error;
	error = rf_transport_start(frontend);
	if (error)
		goto destroy_link;
	error = agree_on_policy(frontend) ?: rf_counters_share(frontend) ?:
		rf_iommu_register(frontend);
	if (error)
		goto stop_transport;

	frontend->last_aging = jiffies;
	queue_delayed_work(system_dfl_wq, &frontend->upkeep, 0);
	dev_info(&vdev->dev, "policy %s, %u lanes\n", frontend->settings.policy->name, nr_lanes);
	return 0;

stop_transport:
	rf_transport_stop(frontend);
destroy_link:
	rf_link_destroy(&frontend->link);
	return error;
}

static void ringfence_remove(struct virtio_device *vdev)
{
	struct rf_frontend *frontend = vdev->priv;

	cancel_work_sync(&frontend->follow_offer);
	cancel_delayed_work_sync(&frontend->upkeep);
	rf_iommu_unregister(frontend);
	rf_transport_stop(frontend);
	rf_link_destroy(&frontend->link);
}

static void ringfence_config_changed(struct virtio_device *vdev)
{
	queue_work(system_dfl_wq, &((struct rf_frontend *)vdev->priv)->follow_offer);
}

static const unsigned int features[] = {
	VIRTIO_IOMMU_F_INPUT_RANGE,
	VIRTIO_IOMMU_F_MAP_UNMAP,
	VIRTIO_IOMMU_F_PROBE,
	RINGFENCE_F_EXTENSION,
};

static const struct virtio_device_id ids[] = {
	{ VIRTIO_ID_IOMMU, VIRTIO_DEV_ANY_ID },
	{ 0 },
};
MODULE_DEVICE_TABLE(virtio, ids);

static struct virtio_driver ringfence_driver = {
	.driver.name = KBUILD_MODNAME,
	.driver.dev_groups = rf_attribute_groups,
	.id_table = ids,
	.feature_table = features,
	.feature_table_size = ARRAY_SIZE(features),
	.probe = ringfence_probe,
	.remove = ringfence_remove,
	.config_changed = ringfence_config_changed,
};

static int __init ringfence_init(void)
{
	int error = rf_holdings_watch();

	if (error)
		return error;
	error = register_virtio_driver(&ringfence_driver);
	if (error)
		rf_holdings_unwatch();
	return error;
}
module_init(ringfence_init);

static void __exit ringfence_exit(void)
{
	unregister_virtio_driver(&ringfence_driver);
	rf_holdings_unwatch();
}
module_exit(ringfence_exit);

MODULE_DESCRIPTION("Guest frontend of the ringfence paravirtual IOMMU");
MODULE_LICENSE("GPL");
