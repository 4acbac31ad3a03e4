// SPDX-License-Identifier: GPL-2.0
/* The virtio driver: finds a ringfence device, agrees on a policy, and takes over its endpoints. */
#include <linux/module.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>

#include "instance.h"

static_assert(PAGE_SHIFT == RINGFENCE_PAGE_SHIFT);

/* No unmap takes effect any more, so the devices must not go on. */
static void give_up(struct rf_transport *transport)
{
	struct virtio_device *vdev = transport->vdev;
	struct pci_dev *pdev = NULL;

	for_each_pci_dev(pdev)
		if (rf_serves(&pdev->dev))
			pci_clear_master(pdev);
	/* A driver may undo that, but not the host's reset. A device that is gone never ends one. */
	if (vdev->config->get_status(vdev) != U8_MAX) {
		guard(mutex)(&rf_frontend_of(transport)->groups_lock);
		rf_transport_cut_off(transport, true);
		rf_transport_stop(transport);
	}
	dev_err(&vdev->dev,
		"the host does not answer, so DMA is stopped; bind this driver again, or reboot\n");
}

static const struct rf_transport_ops transport_ops = {
	.answer_alone = rf_answer_alone,
	.note_stopped = rf_note_stopped,
	.give_up = give_up,
};

static void init_instance(struct rf_instance *instance, struct virtio_device *vdev)
{
	struct rf_frontend *frontend = &instance->frontend;

	rf_transport_init(&frontend->transport, vdev, &transport_ops);
	mutex_init(&frontend->groups_lock);
	INIT_LIST_HEAD(&frontend->groups);
	INIT_DELAYED_WORK(&frontend->recover, rf_recover);
	instance->switcher.frontend = frontend;
	INIT_WORK(&instance->switcher.follow_offer, rf_follow_offer);
	INIT_DELAYED_WORK(&instance->switcher.upkeep, rf_upkeep);
	INIT_WORK(&instance->park, rf_follow_park);
	rf_memory_init(&instance->memory, frontend);
}

static void stop_work(struct rf_instance *instance)
{
	cancel_work_sync(&instance->park);
	cancel_work_sync(&instance->switcher.follow_offer);
	cancel_delayed_work_sync(&instance->switcher.upkeep);
	cancel_delayed_work_sync(&instance->frontend.recover);
	cancel_work_sync(&instance->frontend.transport.give_up);
	cancel_delayed_work_sync(&instance->memory.follow);
}

static int ringfence_probe(struct virtio_device *vdev)
{
	struct rf_instance *instance = devm_kzalloc(&vdev->dev, sizeof(*instance), GFP_KERNEL);
	struct rf_transport *transport;
	struct rf_frontend *frontend;
	unsigned int nr_lanes;
	int error;

	if (!instance)
		return -ENOMEM;
	init_instance(instance, vdev);
	frontend = &instance->frontend;
	transport = &frontend->transport;

	nr_lanes = rf_lanes_of(vdev);
	if (!nr_lanes)
		return -ENODEV;
	frontend->viot = rf_has_viot(vdev);
	error = rf_link_init(&transport->link, nr_lanes);
	if (error)
		return error;
	error = rf_greet(transport, &frontend->settings);
	if (error)
		goto destroy_link;
	error = rf_iommu_register(frontend);
	if (error)
		goto stop_transport;

	rf_crash_watch(transport);
	instance->switcher.last_aging = jiffies;
	queue_delayed_work(rf_workqueue, &instance->switcher.upkeep, 0);
	rf_memory_start(&instance->memory);
	dev_info(&vdev->dev, "policy %s, %u lanes\n", frontend->settings.policy->name, nr_lanes);
	return 0;

stop_transport:
	rf_transport_stop(transport);
destroy_link:
	stop_work(instance);
	rf_link_destroy(&transport->link);
	return error;
}

static void ringfence_remove(struct virtio_device *vdev)
{
	struct rf_instance *instance = rf_instance_of(vdev);
	struct rf_transport *transport = vdev->priv;

	rf_crash_unwatch(transport);
	rf_memory_stop(&instance->memory);
	stop_work(instance);
	rf_iommu_unregister(&instance->frontend);
	rf_transport_stop(transport);
	/* Until the reset, an event could queue work again. */
	stop_work(instance);
	rf_link_destroy(&transport->link);
}

/* The devices behind it have shut down. After a kexec the host must not write the old queues. */
static void ringfence_shutdown(struct device *dev)
{
	struct rf_transport *transport = dev_to_virtio(dev)->priv;

	rf_transport_cut_off(transport, true);
	rf_transport_stop(transport);
}

static void ringfence_config_changed(struct virtio_device *vdev)
{
	struct rf_instance *instance = rf_instance_of(vdev);

	queue_work(rf_workqueue, &instance->switcher.follow_offer);
	queue_work(rf_workqueue, &instance->park);
	rf_memory_ask(&instance->memory);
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
	error = register_virtio_driver(&rf_kicker_driver);
	if (error)
		goto unwatch;
	error = register_virtio_driver(&ringfence_driver);
	if (error)
		goto unregister_kicker;
	/* Newer buses reset their devices themselves, and so do some stable releases of older ones. */
	if (!ringfence_driver.driver.bus->shutdown)
		ringfence_driver.driver.shutdown = ringfence_shutdown;
	error = rf_stock_watch(&ringfence_driver);
	if (!error) {
		rf_paging_allow();
		return 0;
	}

	unregister_virtio_driver(&ringfence_driver);
unregister_kicker:
	unregister_virtio_driver(&rf_kicker_driver);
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
	unregister_virtio_driver(&rf_kicker_driver);
	rf_holdings_unwatch();
	destroy_workqueue(rf_workqueue);
}
module_exit(ringfence_exit);

MODULE_DESCRIPTION("Guest frontend of the ringfence paravirtual IOMMU");
MODULE_VERSION(RINGFENCE_RELEASE);
MODULE_LICENSE("GPL");
