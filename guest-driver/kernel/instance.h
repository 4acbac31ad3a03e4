/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The top of the module. Each folder here includes only the headers of those before it: transport,
 * dma, groups, switch, memory. The files beside this header may use all of them.
 */
#ifndef RF_INSTANCE_H
#define RF_INSTANCE_H

#include "memory/memory.h"
#include "switch/switch.h"

/* All that the module keeps for one ringfence device. */
struct rf_instance {
	struct rf_frontend frontend;
	struct rf_switcher switcher;
	struct rf_memory memory;
	struct work_struct park;
};

static inline struct rf_instance *rf_instance_of(struct virtio_device *vdev)
{
	return container_of(rf_frontend_of(vdev->priv), struct rf_instance, frontend);
}

/* sleep.c */
int rf_freeze(struct virtio_device *vdev);
int rf_restore(struct virtio_device *vdev);
void rf_answer_alone(struct rf_lane *lane);

/* park.c */
void rf_follow_park(struct work_struct *work);

/* sysfs.c */
extern const struct attribute_group *rf_attribute_groups[];

#endif
