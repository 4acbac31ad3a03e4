/* SPDX-License-Identifier: GPL-2.0 */
/* The virtio device: its queues, its requests and its events. It calls upwards only through its ops. */
#ifndef RF_TRANSPORT_H
#define RF_TRANSPORT_H

#include <linux/mutex.h>
#include <linux/pci.h>
#include <linux/virtio.h>
#include <linux/workqueue.h>

#include "../../core/setup.h"
#include "../compat.h"

struct rf_transport;

struct rf_transport_ops {
	/* Answers a lane's request in the place of a host that is cut off. */
	void (*answer_alone)(struct rf_lane *lane);
	/* The host has stopped a queue of this endpoint. This runs in an interrupt. */
	void (*note_stopped)(struct rf_transport *transport, u32 endpoint);
	/* The host has left a request unanswered, so no unmap takes effect any more. This may sleep. */
	void (*give_up)(struct rf_transport *transport);
};

/* The virtio device has this as its private data. */
struct rf_transport {
	struct rf_link link;
	struct virtio_device *vdev;
	const struct rf_transport_ops *ops;
	/* This covers the next two. Compaction takes it, so nothing is allocated under it. */
	struct mutex control_lock;
	struct virtqueue *control_queue;
	/* A request and its reply. The callers' own buffers may be on a vmapped stack. */
	u8 control_buffer[SZ_4K];
	/* Whether the lanes' requests are kept from the host, for a sleep or a shutdown. */
	bool is_cut_off;
	/* No request is sent once the host has left one unanswered, or the queues are gone. */
	bool has_given_up;
	struct work_struct give_up;
	struct virtqueue *event_queue;
	struct virtio_iommu_fault events[16];
	struct notifier_block on_panic;
};

/* All of the module's work runs here. It stands still while the guest goes to sleep, sleeps and wakes. */
extern struct workqueue_struct *rf_workqueue;

/* transport.c */
void rf_transport_init(struct rf_transport *transport, struct virtio_device *vdev,
		       const struct rf_transport_ops *ops);
int rf_transport_start(struct rf_transport *transport);
/* Resets the device. It does nothing the second time. */
void rf_transport_stop(struct rf_transport *transport);
/* When this returns, no lane's request is still on its old way. */
void rf_transport_cut_off(struct rf_transport *transport, bool is_cut_off);
/* Sends a request on the control queue. `reply` is what precedes the tail. */
int rf_request(struct rf_transport *transport, const void *request, size_t request_size,
	       void *reply, size_t reply_size);

/* Takes the answer off the queue, if it comes within so many spins. */
bool rf_spin_for_answer(struct virtqueue *queue, unsigned int spins);

/* kicker.c */
extern struct virtio_driver rf_kicker_driver;
/* Kicks the lane through the kicker, and takes its answer. False if the lane needs its own kick. */
bool rf_kicker_gets_answer(struct rf_lane *lane);
/* Stops the kicker or starts it again. After a failed migration, cloud-hypervisor hangs on one that is in use. */
void rf_kicker_park(bool parks);

/* greeting.c */
/* Returns the device's number of lanes, or 0 for some other virtio-iommu or too old a host. */
unsigned int rf_lanes_of(struct virtio_device *vdev);
bool rf_has_viot(struct virtio_device *vdev);
/* Starts the transport, and gets the policy. After a failure the transport is stopped. */
int rf_greet(struct rf_transport *transport, struct rf_settings *settings);

/* events.c */
void rf_events_start(struct rf_transport *transport);
void rf_events_arrived(struct virtqueue *queue);

/* crash.c */
void rf_crash_watch(struct rf_transport *transport);
void rf_crash_unwatch(struct rf_transport *transport);

/* counters.c */
int rf_counters_share(struct rf_transport *transport);
/* Adds up all CPUs' values of the counter at this offset in struct ringfence_counters. */
u64 rf_counters_sum(struct rf_link *link, size_t offset);

#endif
