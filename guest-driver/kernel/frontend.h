/* SPDX-License-Identifier: GPL-2.0 */
/* What the kernel files of the module share. */
#ifndef RF_FRONTEND_H
#define RF_FRONTEND_H

#include <linux/dma-map-ops.h>
#include <linux/iommu.h>
#include <linux/mutex.h>
#include <linux/pci.h>
#include <linux/virtio.h>
#include <linux/workqueue.h>

#include "../core/setup.h"
#include "compat.h"
#include "forgotten.h"
#include "memory.h"

/* The host's limit on endpoints. */
#define RF_MAX_DEVICES 32
/* Endpoints are all on bus 0. */
#define RF_ENDPOINT_IDS 256

/*
 * A group's own domain has the group's number, which the host counts from 1. Blocked groups share
 * one without mappings, because under direct-map a detached device reaches all RAM.
 */
#define RF_EMPTY_DOMAIN (1 << 30)
#define RF_FIRST_USER_DOMAIN (RF_EMPTY_DOMAIN + 1)

struct rf_frontend {
	struct rf_link link;
	struct virtio_device *vdev;
	struct iommu_device iommu;
	/* Whether the firmware tells the IOMMU core which devices are ours. */
	bool viot;
	/* Covers the next two. Compaction takes it, so nothing is allocated under it. */
	struct mutex control_lock;
	struct virtqueue *control_queue;
	/* A request and its reply. The callers' own buffers may be on a vmapped stack. */
	u8 control_buffer[SZ_4K];
	/* Whether the lanes' requests are kept from the host, for a sleep or a shutdown. */
	bool is_cut_off;
	/* No request is sent once the host has left one unanswered, or the queues are gone. */
	bool has_given_up;
	struct work_struct give_up;
	/* Covers the next four, and core/setup.h. Taken before RTNL and control_lock. */
	struct mutex groups_lock;
	struct list_head groups;
	struct rf_settings settings;
	/* Of a switch that has failed, until the host has taken it. */
	struct ringfence_switch last_step;
	/* In jiffies. */
	unsigned long last_aging;
	struct delayed_work upkeep;
	struct work_struct follow_offer;
	/* The endpoints with a queue that the host has stopped. */
	DECLARE_BITMAP(stopped, RF_ENDPOINT_IDS);
	struct delayed_work recover;
	struct virtqueue *event_queue;
	struct virtio_iommu_fault events[16];
	struct notifier_block on_panic;
	struct rf_memory memory;
};

/* Devices that the host cannot isolate from each other, and their domain. */
struct rf_group {
	struct rf_domain domain;
	struct rf_frontend *frontend;
	struct list_head node;
	unsigned int nr_devices;
	struct pci_dev *devices[RF_MAX_DEVICES];
	struct iommu_group *iommu_group;
	/* While VFIO has it, `domain` is empty. Without a `user_domain` it is blocked meanwhile. */
	bool is_lent;
	struct iommu_domain *user_domain;
	/* Where the host has its devices. */
	u32 host_domain;
	/* What the host was last told. */
	struct ringfence_holdings holdings;
	/* While the guest sleeps. */
	struct rf_keepsake *keepsake;
};

/* A protected device. The IOMMU core keeps it for us, as the device's private data. */
struct rf_device {
	struct rf_group *group;
	/* Its driver's, from the table. */
	u32 traits;
	/* Set by syncs.c, and cleared by the next map of a buffer that the device can write. */
	bool syncs_may_rest;
	/* The next three are covered by groups_lock. This grace period began when that was set. */
	unsigned long grace_period;
	struct ringfence_driver report;
	bool is_reported;
	struct rf_forgotten forgotten;
};

/* It stands still while the guest goes to sleep, sleeps and wakes. */
extern struct workqueue_struct *rf_workqueue;

#define rf_for_each_group(group, frontend) list_for_each_entry(group, &(frontend)->groups, node)

static inline struct rf_device *rf_device_of(struct device *dev)
{
	return dev_iommu_priv_get(dev);
}

static inline struct rf_group *rf_group_of(struct device *dev)
{
	return rf_device_of(dev)->group;
}

static inline bool rf_is_disk(struct pci_dev *pdev)
{
	return pdev->class >> 16 == PCI_BASE_CLASS_STORAGE;
}

static inline bool rf_is_of_class(struct device *dev, const char *name)
{
	return dev->class && !strcmp(dev->class->name, name);
}

/* greeting.c */
/* Its number of lanes, or 0 if this is some other virtio-iommu, or too old a host. */
unsigned int rf_lanes_of(struct virtio_device *vdev);
bool rf_has_viot(struct virtio_device *vdev);
/* Starts the transport, and gets the policy. After a failure the transport is stopped. */
int rf_greet(struct rf_frontend *frontend, struct rf_settings *settings);

/* transport.c */
int rf_transport_start(struct rf_frontend *frontend);
/* Resets the device. It does nothing the second time. */
void rf_transport_stop(struct rf_frontend *frontend);
/* When it returns, no lane's request is still on its old way. */
void rf_transport_cut_off(struct rf_frontend *frontend, bool is_cut_off);
void rf_give_up(struct work_struct *work);
/* Sends a request on the control queue. `reply` is what precedes the tail. */
int rf_request(struct rf_frontend *frontend, const void *request, size_t request_size,
	       void *reply, size_t reply_size);

/* endpoint.c */
u32 rf_endpoint_id(struct pci_dev *pdev);
/* Both with groups_lock held. The first has a closed domain adopt the policy in force. */
int rf_group_start(struct rf_group *group);
void rf_group_queue_maps(struct rf_group *group);
/* Attaches all of its devices to this domain of the host. */
int rf_group_move(struct rf_group *group, u32 host_domain);
bool rf_protects(struct rf_frontend *frontend, struct pci_dev *pdev);
/* From the first until the second, rf_device_of() finds the device. */
int rf_endpoint_attach(struct rf_frontend *frontend, struct pci_dev *pdev);
void rf_endpoint_detach(struct pci_dev *pdev);

/* binding.c */
/* Looks the driver up in the table, ahead of its probe. NULL says that the driver has gone. */
void rf_note_driver(struct device *dev, const struct device_driver *driver);
/* The rest need groups_lock. This one tells the host what has changed, or all after its reset. */
void rf_drivers_report(struct rf_group *group, bool was_reset);
/* What the group's new buffers may expose beyond its policy, because none of them is copied. */
u32 rf_uncopied_exposure(struct rf_group *group);

/* paging.c */
void rf_paging_allow(void);
void rf_paging_leave(void);

/* iommu.c */
int rf_iommu_register(struct rf_frontend *frontend);
void rf_iommu_unregister(struct rf_frontend *frontend);

/* lending.c */
int rf_attach_default(RF_ATTACHMENT);
int rf_attach_blocked(RF_ATTACHMENT);
/* Leaves it blocked. */
void rf_group_lend(struct rf_group *group);

/* user_domain.c */
struct iommu_domain *rf_user_domain_create(struct rf_frontend *frontend);
/* The group must be lent, and in no other. A failure leaves it blocked. */
int rf_user_domain_join(struct iommu_domain *domain, struct rf_group *group);
void rf_user_domain_leave(struct rf_group *group);

/* takeover.c */
/* Runs `change` while the protected devices have no driver, then binds them again. */
int rf_with_drivers_unbound(struct rf_frontend *frontend,
			    int (*change)(struct rf_frontend *frontend), bool rebind);
/* Without `counts_all`, only an open disk counts. If the answer is yes, it is logged. */
bool rf_is_in_use(struct pci_dev *pdev, bool counts_all);
bool rf_has_disk_in_use(struct rf_frontend *frontend);

/* stock.c: takes ringfence's device from Linux's own driver, now and whenever that gets it. */
int rf_stock_watch(struct virtio_driver *driver);
void rf_stock_unwatch(void);

/* sleep.c */
int rf_freeze(struct virtio_device *vdev);
int rf_restore(struct virtio_device *vdev);
/* In the place of a host that is cut off. */
void rf_answer_alone(struct rf_lane *lane);

/* switch.c */
void rf_follow_offer(struct work_struct *work);
/* Sends `last_step`, which the host refuses while too much is still mapped. */
void rf_finish_switch(struct rf_frontend *frontend);

/* drain.c */
struct rf_pause;
struct rf_group *rf_find_obstacle(struct rf_frontend *frontend, u32 forbidden);
struct rf_group *rf_drain(struct rf_frontend *frontend, u32 unwanted, u32 forbidden,
			  struct rf_pause *pause);

/* holdings.c */
int rf_holdings_watch(void);
void rf_holdings_unwatch(void);
/* With groups_lock held. */
void rf_holdings_report(struct rf_group *group, long dropped);
bool rf_is_storage(struct rf_group *group);
/* Whether it is known to keep buffers with any of this exposure, even if it is restarted. */
bool rf_is_sure_to_keep(struct rf_group *group, u32 exposure);

/* upkeep.c */
void rf_upkeep(struct work_struct *work);
/* With groups_lock held. */
void rf_sweep_and_report(struct rf_frontend *frontend, bool ages);

/* pause.c: the running interfaces of a frontend's devices. All but the last need RTNL. */
struct rf_pause {
	unsigned int count;
	/* When the first was stopped. */
	ktime_t start;
	struct rf_paused {
		struct net_device *netdev;
		bool had_carrier, is_stopped;
	} nics[2 * RF_MAX_DEVICES];
};
/* False if a stuck driver does not give RTNL up. */
bool rf_lock_rtnl(void);
bool rf_has_running_nic(struct rf_group *group);
void rf_pause_nics(struct rf_pause *pause, struct pci_dev *pdev);
/* The first error. Those that failed stay stopped. */
int rf_open_nics(struct rf_pause *pause);
void rf_stop_nics(struct rf_pause *pause);
/* Opens them, and takes down those that cannot be opened. */
void rf_resume_nics(struct rf_pause *pause);
/* Ends the pause, and returns its microseconds. */
s64 rf_await_links(struct rf_pause *pause);

/* recovery.c */
void rf_note_stopped(struct rf_frontend *frontend, u32 endpoint);
void rf_recover(struct work_struct *work);

/* events.c */
void rf_events_start(struct rf_frontend *frontend);
void rf_events_arrived(struct virtqueue *queue);

/* dma_ops.c */
extern const struct dma_map_ops rf_dma_ops;
/* For the drivers of forgotten.c, so that no other pays for it. */
extern const struct dma_map_ops rf_forgetful_ops;

static inline bool rf_serves(struct device *dev)
{
	const struct dma_map_ops *ops = get_dma_ops(dev);

	return ops == &rf_dma_ops || ops == &rf_forgetful_ops;
}

/* crash.c */
void rf_crash_watch(struct rf_frontend *frontend);
void rf_crash_unwatch(struct rf_frontend *frontend);

/* traffic.c */
void rf_traffic_read(struct rf_frontend *frontend);

/* counters.c */
int rf_counters_share(struct rf_frontend *frontend);
/* Of the counter at this offset in struct ringfence_counters. */
u64 rf_counters_sum(struct rf_link *link, size_t offset);
extern const struct attribute_group *rf_attribute_groups[];

#endif
