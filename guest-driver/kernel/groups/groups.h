/* SPDX-License-Identifier: GPL-2.0 */
/* The protected devices: finding them, their groups and drivers, and lending them to VFIO. */
#ifndef RF_GROUPS_H
#define RF_GROUPS_H

#include "../dma/dma.h"
#include "../transport/transport.h"

/* Endpoints are all on bus 0. */
#define RF_ENDPOINT_IDS 256

/*
 * A group's own domain has the group's number, which the host counts from 1. Blocked groups share
 * one without mappings, because under direct-map a detached device reaches all RAM.
 */
#define RF_EMPTY_DOMAIN (1 << 30)
#define RF_FIRST_USER_DOMAIN (RF_EMPTY_DOMAIN + 1)

/* One ringfence device, and the groups behind it. */
struct rf_frontend {
	struct rf_transport transport;
	struct iommu_device iommu;
	/* Whether the firmware tells the IOMMU core which devices are ours. */
	bool viot;
	/* This covers the next two, and core/setup.h. It is taken before RTNL and control_lock. */
	struct mutex groups_lock;
	struct list_head groups;
	struct rf_settings settings;
	/* The endpoints with a queue that the host has stopped. */
	DECLARE_BITMAP(stopped, RF_ENDPOINT_IDS);
	struct delayed_work recover;
};

static inline struct rf_frontend *rf_frontend_of(struct rf_transport *transport)
{
	return container_of(transport, struct rf_frontend, transport);
}

#define rf_for_each_group(group, frontend) list_for_each_entry(group, &(frontend)->groups, node)

static inline bool rf_is_disk(struct pci_dev *pdev)
{
	return pdev->class >> 16 == PCI_BASE_CLASS_STORAGE;
}

static inline bool rf_is_of_class(struct device *dev, const char *name)
{
	return dev->class && !strcmp(dev->class->name, name);
}

/* endpoint.c */
u32 rf_endpoint_id(struct pci_dev *pdev);
/* Both need groups_lock. The first has a closed domain adopt the policy in force. */
int rf_group_start(struct rf_group *group);
void rf_group_queue_maps(struct rf_group *group);
/* Attaches all of the group's devices to this domain of the host. */
int rf_group_move(struct rf_group *group, u32 host_domain);
bool rf_protects(struct rf_frontend *frontend, struct pci_dev *pdev);
/* rf_device_of() finds a device from its attach until its detach. */
int rf_endpoint_attach(struct rf_frontend *frontend, struct pci_dev *pdev);
void rf_endpoint_detach(struct pci_dev *pdev);

/* binding.c */
/* Whether this PCI driver has the callbacks for hibernation, and no process behind it. */
bool rf_can_park(const struct device_driver *driver);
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
/* The group is blocked afterwards. */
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

/* holdings.c */
int rf_holdings_watch(void);
void rf_holdings_unwatch(void);
/* This needs groups_lock. */
void rf_holdings_report(struct rf_group *group, long dropped);
bool rf_is_storage(struct rf_group *group);
/* Whether the group is known to keep buffers with any of this exposure, even if it is restarted. */
bool rf_is_sure_to_keep(struct rf_group *group, u32 exposure);

/* pause.c: the running interfaces of a frontend's devices. */
struct rf_pause {
	unsigned int count;
	/* When the first was stopped. */
	ktime_t start;
	bool has_rtnl;
	struct rf_paused {
		struct net_device *netdev;
		bool had_carrier, is_stopped;
	} nics[2 * RF_MAX_DEVICES];
};
/* Takes RTNL, unless the pause has it already. The calls down to rf_resume_nics() need it. */
bool rf_pause_begin(struct rf_pause *pause);
bool rf_has_running_nic(struct rf_group *group);
void rf_pause_nics(struct rf_pause *pause, struct pci_dev *pdev);
/* Returns the first error. The NICs that failed stay stopped. */
int rf_open_nics(struct rf_pause *pause);
void rf_stop_nics(struct rf_pause *pause);
/* Opens the NICs, takes down those that cannot be opened, and gives RTNL back if the pause has it. */
void rf_resume_nics(struct rf_pause *pause);
/* Ends the pause, and returns its microseconds. */
s64 rf_await_links(struct rf_pause *pause);

/* recovery.c */
void rf_note_stopped(struct rf_transport *transport, u32 endpoint);
void rf_recover(struct work_struct *work);

/* traffic.c */
struct net_device;
void rf_visit_running_interfaces(struct device *dev, void (*visitor)(struct net_device *, void *), void *data);
void rf_traffic_update(struct rf_frontend *frontend);
/* Answers the host, which wants the sum of this moment. */
void rf_traffic_read(struct rf_frontend *frontend);

#endif
