// SPDX-License-Identifier: GPL-2.0
/*
 * The virtqueues. Each but the event queue carries one request at a time, and the host serves
 * it during the kick, so they are polled and have no interrupts.
 */
#include <linux/delay.h>
#include <linux/virtio_config.h>

#include "frontend.h"

#define EVENT_QUEUE 1

/* For a host thread that polls, before the wait is counted in steps. */
#define QUICK_SPINS 100000
#define STEP_US 10
#define STEPS_PER_KICK (USEC_PER_SEC / STEP_US)
#define KICKS 10

/* It counts its own delays, because the clock runs on while the guest is paused. */
static noinline bool await_answer(struct virtqueue *queue)
{
	unsigned int written;

	for (unsigned int spin = 0; spin < QUICK_SPINS; spin++) {
		if (virtqueue_get_buf(queue, &written))
			return true;
		cpu_relax();
	}
	for (unsigned int step = 1; step < KICKS * STEPS_PER_KICK; step++) {
		if (virtqueue_get_buf(queue, &written))
			return true;
		if (virtqueue_is_broken(queue))
			return false;
		udelay(STEP_US);
		/* A host that is only slow returns from the read when it has served the kick. */
		if (!(step % STEPS_PER_KICK) && virtqueue_notify(queue))
			queue->vdev->config->get_status(queue->vdev);
	}
	return false;
}

/* False if the host may yet write the reply. */
static bool exchange(struct rf_frontend *frontend, struct virtqueue *queue, void *request,
		     size_t request_size, void *reply, size_t reply_size)
{
	struct scatterlist out, in, *parts[] = { &out, &in };
	unsigned int written;

	sg_init_one(&out, request, request_size);
	sg_init_one(&in, reply, reply_size);
	if (READ_ONCE(frontend->has_given_up) ||
	    virtqueue_add_sgs(queue, parts, 1, 1, queue, GFP_ATOMIC))
		return true;
	virtqueue_kick(queue);
	if (virtqueue_get_buf(queue, &written) || await_answer(queue))
		return true;
	WRITE_ONCE(frontend->has_given_up, true);
	queue_work(rf_workqueue, &frontend->give_up);
	return false;
}

/* No unmap takes effect any more, so the devices must not go on. */
void rf_give_up(struct work_struct *work)
{
	struct rf_frontend *frontend = container_of(work, struct rf_frontend, give_up);
	struct virtio_device *vdev = frontend->vdev;
	struct pci_dev *pdev = NULL;

	for_each_pci_dev(pdev)
		if (rf_serves(&pdev->dev))
			pci_clear_master(pdev);
	/* A driver may undo that, but not the host's reset. A device that is gone never ends one. */
	if (vdev->config->get_status(vdev) != U8_MAX) {
		guard(mutex)(&frontend->groups_lock);
		rf_transport_cut_off(frontend, true);
		rf_transport_stop(frontend);
	}
	dev_err(&vdev->dev,
		"the host does not answer, so DMA is stopped; bind this driver again, or reboot\n");
}

void rf_host_submit(struct rf_lane *lane)
{
	struct rf_frontend *frontend = container_of(lane->link, struct rf_frontend, link);

	if (unlikely(READ_ONCE(frontend->is_cut_off)))
		return rf_answer_alone(lane);
	exchange(frontend, lane->queue, &lane->request,
		 sizeof(lane->request.head) + lane->count * sizeof(struct ringfence_op),
		 &lane->reply, sizeof(lane->reply));
}

int rf_request(struct rf_frontend *frontend, const void *request, size_t request_size,
	       void *reply, size_t reply_size)
{
	size_t in_size = reply_size + sizeof(struct virtio_iommu_req_tail);
	u8 *out = frontend->control_buffer, *in = out + request_size, status;

	if (request_size + in_size > sizeof(frontend->control_buffer))
		return -E2BIG;
	guard(mutex)(&frontend->control_lock);
	/* After that, the host may yet write the last reply into the buffer. */
	if (!frontend->control_queue || READ_ONCE(frontend->has_given_up))
		return -EIO;
	memcpy(out, request, request_size);
	memset(in, 0, in_size);
	in[reply_size] = VIRTIO_IOMMU_S_IOERR;
	if (!exchange(frontend, frontend->control_queue, out, request_size, in, in_size))
		return -EIO;
	if (reply)
		memcpy(reply, in, reply_size);
	status = in[reply_size];

	switch (status) {
	case VIRTIO_IOMMU_S_OK:
		return 0;
	case VIRTIO_IOMMU_S_NOENT:
		return -ENODEV;
	case VIRTIO_IOMMU_S_NOMEM:
		return -ENOMEM;
	default:
		return -EIO;
	}
}

int rf_transport_start(struct rf_frontend *frontend)
{
	unsigned int count = RINGFENCE_FIRST_LANE_QUEUE + frontend->link.nr_lanes;
	struct virtqueue_info *infos = kcalloc(count, sizeof(*infos), GFP_KERNEL);
	struct virtqueue **queues = kcalloc(count, sizeof(*queues), GFP_KERNEL);
	int error = -ENOMEM;

	if (infos && queues) {
		for (unsigned int i = 0; i < count; i++)
			infos[i].name = "ringfence";
		infos[EVENT_QUEUE].callback = rf_events_arrived;
		error = rf_find_queues(frontend->vdev, count, queues, infos);
	}
	if (!error) {
		frontend->has_given_up = false;
		frontend->control_queue = queues[0];
		for (unsigned int i = 0; i < frontend->link.nr_lanes; i++)
			frontend->link.lanes[i]->queue = queues[RINGFENCE_FIRST_LANE_QUEUE + i];
		frontend->event_queue = queues[EVENT_QUEUE];
		rf_events_start(frontend);
		virtio_device_ready(frontend->vdev);
	}
	kfree(queues);
	kfree(infos);
	return error;
}

void rf_transport_cut_off(struct rf_frontend *frontend, bool is_cut_off)
{
	WRITE_ONCE(frontend->is_cut_off, is_cut_off);
	for (unsigned int i = 0; i < frontend->link.nr_lanes; i++) {
		spin_lock_irq(&frontend->link.lanes[i]->lock);
		spin_unlock_irq(&frontend->link.lanes[i]->lock);
	}
}

void rf_transport_stop(struct rf_frontend *frontend)
{
	struct virtqueue *queue;

	mutex_lock(&frontend->control_lock);
	queue = frontend->control_queue;
	frontend->control_queue = NULL;
	mutex_unlock(&frontend->control_lock);
	if (!queue)
		return;
	WRITE_ONCE(frontend->has_given_up, true);
	virtio_reset_device(frontend->vdev);
	frontend->vdev->config->del_vqs(frontend->vdev);
}
