// SPDX-License-Identifier: GPL-2.0
/* The host's reports of DMA that it has blocked, and of queues that it has stopped. */
#include "transport.h"

/* The host looks for a buffer when it has an event, so it needs no kick. */
static void offer(struct virtqueue *queue, struct virtio_iommu_fault *buffer)
{
	struct scatterlist sg;

	sg_init_one(&sg, buffer, sizeof(*buffer));
	virtqueue_add_inbuf(queue, &sg, 1, buffer, GFP_ATOMIC);
}

void rf_events_start(struct rf_transport *transport)
{
	for (unsigned int i = 0; i < ARRAY_SIZE(transport->events); i++)
		offer(transport->event_queue, &transport->events[i]);
}

static void log_fault(struct device *dev, const struct virtio_iommu_fault *fault)
{
	u32 flags = le32_to_cpu(fault->flags), endpoint = le32_to_cpu(fault->endpoint);
	char where[24] = "";

	if (flags & VIRTIO_IOMMU_FAULT_F_ADDRESS)
		snprintf(where, sizeof(where), " at %#llx", le64_to_cpu(fault->address));
	dev_warn_ratelimited(dev, "the host blocked a DMA %s%s by %04x:%02x:%02x.%x\n",
			     flags & VIRTIO_IOMMU_FAULT_F_WRITE ? "write" : "read", where,
			     endpoint >> 16, PCI_BUS_NUM(endpoint), PCI_SLOT(endpoint),
			     PCI_FUNC(endpoint));
}

void rf_events_arrived(struct virtqueue *queue)
{
	struct rf_transport *transport = queue->vdev->priv;
	struct virtio_iommu_fault *fault;
	unsigned int length;

	while ((fault = virtqueue_get_buf(queue, &length))) {
		if (le32_to_cpu(fault->flags) & RINGFENCE_FAULT_F_STOPPED)
			transport->ops->note_stopped(transport, le32_to_cpu(fault->endpoint));
		else
			log_fault(&queue->vdev->dev, fault);
		offer(queue, fault);
	}
}
