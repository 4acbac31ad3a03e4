// SPDX-License-Identifier: GPL-2.0
/* The virtio driver: finds a ringfence device, agrees on a policy, and takes over its endpoints. */
#include <linux/module.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>

#include "frontend.h"

static_assert(PAGE_SHIFT == RINGFENCE_PAGE_SHIFT);

struct workqueue_struct *rf_workqueue;

static void stop_work(struct rf_frontend *frontend)
{
	cancel_work_sync(&frontend->follow_offer);
	cancel_delayed_work_sync(&frontend->upkeep);
	cancel_delayed_work_sync(&frontend->recover);
	cancel_work_sync(&frontend->give_up);
	cancel_delayed_work_sync(&frontend->memory.follow);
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
	INIT_WORK(&frontend->give_up, rf_give_up);
	INIT_WORK(&frontend->follow_offer, rf_follow_offer);
	INIT_DELAYED_WORK(&frontend->upkeep, rf_upkeep);
	INIT_DELAYED_WORK(&frontend->recover, rf_recover);
	rf_memory_init(&frontend->memory);

	nr_lanes = rf_lanes_of(vdev);
	if (!nr_lanes)
		return -ENODEV;
	frontend->viot = rf_has_viot(vdev);
	error = rf_link_init(&frontend->link, nr_lanes);
	if (error)
		return error;
	error = rf_greet(frontend, &frontend->settings);
	if (error)
		goto destroy_link;
	error = rf_iommu_register(frontend);
	if (error)
		goto stop_transport;

	rf_crash_watch(frontend);
	frontend->last_aging = jiffies;
	queue_delayed_work(rf_workqueue, &frontend->upkeep, 0);
	rf_memory_start(&frontend->memory);
	dev_info(&vdev->dev, "policy %s, %u lanes\n", frontend->settings.policy->name, nr_lanes);
	return 0;

stop_transport:
	rf_transport_stop(frontend);
destroy_link:
	stop_work(frontend);
	rf_link_destroy(&frontend->link);
	return error;
}

static void ringfence_remove(struct virtio_device *vdev)
{
	struct rf_frontend *frontend = vdev->priv;

	rf_crash_unwatch(frontend);
	rf_memory_stop(&frontend->memory);
	stop_work(frontend);
	rf_iommu_unregister(frontend);
	rf_transport_stop(frontend);
	/* Until the reset, an event could queue some again. */
	stop_work(frontend);
	rf_link_destroy(&frontend->link);
}

/* The devices behind it have shut down. After a kexec the host must not write the old queues. */
static void ringfence_shutdown(struct device *dev)
{
	struct rf_frontend *frontend = dev_to_virtio(dev)->priv;

	rf_transport_cut_off(frontend, true);
	rf_transport_stop(frontend);
}

static void ringfence_config_changed(struct virtio_device *vdev)
{
	struct rf_frontend *frontend = vdev->priv;

	queue_work(rf_workqueue, &frontend->follow_offer);
	rf_memory_ask(&frontend->memory);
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
#ifdef CONFIG_PM_SLEEP
	.freeze = rf_freeze,
	.restore = rf_restore,
#endif
};

static int __init ringfence_init(void)
{
	int error;

	rf_workqueue = alloc_workqueue(KBUILD_MODNAME, WQ_UNBOUND | WQ_FREEZABLE, 0);
	if (!rf_workqueue)
		return -ENOMEM;
	error = rf_holdings_watch();
	if (error)
		goto destroy_queue;
	error = register_virtio_driver(&ringfence_driver);
	if (error)
		goto unwatch;
	/* Newer buses reset their devices themselves, and so do some stable releases of older ones. */
	if (!ringfence_driver.driver.bus->shutdown)
		ringfence_driver.driver.shutdown = ringfence_shutdown;
	error = rf_stock_watch(&ringfence_driver);
	if (!error) {
		rf_paging_allow();
		return 0;
	}

	unregister_virtio_driver(&ringfence_driver);
unwatch:
	rf_holdings_unwatch();
destroy_queue:
	destroy_workqueue(rf_workqueue);
	return error;
}
module_init(ringfence_init);

static void __exit ringfence_exit(void)
{
	rf_paging_leave();
	rf_stock_unwatch();
	unregister_virtio_driver(&ringfence_driver);
	rf_holdings_unwatch();
	destroy_workqueue(rf_workqueue);
}
module_exit(ringfence_exit);

MODULE_DESCRIPTION("Guest frontend of the ringfence paravirtual IOMMU");
MODULE_LICENSE("GPL");
