// SPDX-License-Identifier: GPL-2.0
/*
 * The driver of the kicker, a virtio device whose queues carry nothing. Where the IOMMU is served by
 * another process than the VMM, a kick of its own is an exit to the VMM and then a round trip.
 * The kicker's go from KVM straight to a thread of that process.
 */
#include <linux/module.h>
#include <linux/virtio_config.h>

#include "transport.h"

/* A thread that has a CPU to run on has answered a short request after so many spins. */
#define SPINS 2048
#define MOST_DETOURS 4096

struct kicker {
	u32 count;
	struct virtqueue *queues[RINGFENCE_KICKER_QUEUES_MAX];
};

static struct kicker __rcu *present;
static DEFINE_MUTEX(present_lock);

static bool kick(const struct rf_lane *lane)
{
	struct kicker *kicker;

	guard(rcu)();
	kicker = rcu_dereference(present);
	return kicker && virtqueue_notify(kicker->queues[lane->index % kicker->count]);
}

/*
 * The host's thread may need this very CPU. The IOMMU's own kick gives it up, so after a delay
 * requests take that detour. Their number doubles with each delay, and falls slowly without one.
 */
bool rf_kicker_gets_answer(struct rf_lane *lane)
{
	if (lane->detours_left) {
		lane->detours_left--;
		return false;
	}
	if (!kick(lane))
		return false;
	if (rf_spin_for_answer(lane->queue, SPINS)) {
		lane->next_detours -= DIV_ROUND_UP(lane->next_detours, 16);
		return true;
	}
	lane->detours_left = lane->next_detours;
	lane->next_detours = min(2 * lane->next_detours + 8, MOST_DETOURS);
	return false;
}

static int kicker_start(struct virtio_device *vdev)
{
	struct virtqueue_info infos[RINGFENCE_KICKER_QUEUES_MAX] = {};
	struct kicker *kicker = vdev->priv;
	int error;

	guard(mutex)(&present_lock);
	if (rcu_access_pointer(present))
		return -EBUSY;
	for (unsigned int i = 0; i < kicker->count; i++)
		infos[i].name = "ringfence";
	error = rf_find_queues(vdev, kicker->count, kicker->queues, infos);
	if (error)
		return error;
	virtio_device_ready(vdev);
	rcu_assign_pointer(present, kicker);
	return 0;
}

static void kicker_stop(struct virtio_device *vdev)
{
	guard(mutex)(&present_lock);
	if (rcu_access_pointer(present) != vdev->priv)
		return;
	RCU_INIT_POINTER(present, NULL);
	synchronize_rcu_expedited();
	virtio_reset_device(vdev);
	vdev->config->del_vqs(vdev);
}

static int kicker_probe(struct virtio_device *vdev)
{
	struct kicker *kicker;
	u32 count;

	if (virtio_cread32(vdev, 0) != RINGFENCE_MAGIC)
		return -ENODEV;
	count = virtio_cread32(vdev, sizeof(u32));
	if (!count || count > RINGFENCE_KICKER_QUEUES_MAX)
		return -ENODEV;
	kicker = devm_kzalloc(&vdev->dev, sizeof(*kicker), GFP_KERNEL);
	if (!kicker)
		return -ENOMEM;
	kicker->count = count;
	vdev->priv = kicker;
	return kicker_start(vdev);
}

#ifdef CONFIG_PM_SLEEP
static int kicker_freeze(struct virtio_device *vdev)
{
	kicker_stop(vdev);
	return 0;
}

static int park_kicker(struct device *dev, void *parks)
{
	struct virtio_device *vdev = dev_to_virtio(dev);

	device_lock(dev);
	if (dev->driver == &rf_kicker_driver.driver &&
	    (*(bool *)parks ? virtio_device_freeze(vdev) : virtio_device_restore(vdev)))
		dev_warn(dev, "it has failed to park or to wake, so requests take longer\n");
	device_unlock(dev);
	return 0;
}

void rf_kicker_park(bool parks)
{
	WARN_ON(driver_for_each_device(&rf_kicker_driver.driver, NULL, &parks, park_kicker));
}
#endif

static const struct virtio_device_id ids[] = {
	{ RINGFENCE_KICKER_ID, VIRTIO_DEV_ANY_ID },
	{ 0 },
};

struct virtio_driver rf_kicker_driver = {
	.driver.name = KBUILD_MODNAME "_kicker",
	.id_table = ids,
	.probe = kicker_probe,
	.remove = kicker_stop,
#ifdef CONFIG_PM_SLEEP
	.freeze = kicker_freeze,
	.restore = kicker_start,
#endif
};
