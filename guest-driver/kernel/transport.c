// SPDX-License-Identifier: GPL-2.0
/*
 * The virtqueues. Each but the event queue carries one request at a time, and the host serves
 * it during the kick, so they are polled and have no interrupts.
 */
#include <linux/virtio_config.h>

#include "frontend.h"

#define EVENT_QUEUE 1

static void exchange(struct virtqueue *queue, void *request, size_t request_size, void *reply,
		     size_t reply_size)
{
	struct scatterlist out, in, *parts[] = { &out, &in };
	unsigned int written;

	sg_init_one(&out, request, request_size);
	sg_init_one(&in, reply, reply_size);
	if (virtqueue_add_sgs(queue, parts, 1, 1, queue, GFP_ATOMIC))
		return;
	virtqueue_kick(queue);
	while (!virtqueue_get_buf(queue, &written) && !virtqueue_is_broken(queue))
		cpu_relax();
}

void rf_host_submit(struct rf_lane *lane)
{
	exchange(lane->queue, &lane->request,
		 sizeof(lane->request.head) + lane->count * sizeof(struct ringfence_op),
		 &lane->reply, sizeof(lane->reply));
}

int rf_request(struct rf_frontend *frontend, const void *request, size_t request_size,
	       void *reply, size_t reply_size)
{
	size_t in_size = reply_size + sizeof(struct virtio_iommu_req_tail);
	/* The caller's buffers may be on a vmapped stack. A revocation must get through. */
	u8 *buffer = kzalloc(request_size + in_size, GFP_KERNEL | __GFP_NOFAIL), *in, status;

	memcpy(buffer, request, request_size);
	in = buffer + request_size;
	in[reply_size] = VIRTIO_IOMMU_S_IOERR;

	mutex_lock(&frontend->control_lock);
	exchange(frontend->control_queue, buffer, request_size, in, in_size);
	mutex_unlock(&frontend->control_lock);

	if (reply)
		memcpy(reply, in, reply_size);
	status = in[reply_size];
	kfree(buffer);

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

void rf_transport_stop(struct rf_frontend *frontend)
{
	virtio_reset_device(frontend->vdev);
	/* After the reset, because an event would queue it again. */
	cancel_delayed_work_sync(&frontend->recover);
	frontend->vdev->config->del_vqs(frontend->vdev);
}
