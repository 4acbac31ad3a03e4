/* SPDX-License-Identifier: GPL-2.0 */
/* The kernel's side of core/port.h. */
#ifndef RF_KERNEL_PORT_H
#define RF_KERNEL_PORT_H

#include <linux/atomic.h>
#include <linux/bitops.h>
#include <linux/hrtimer.h>
#include <linux/io.h>
#include <linux/log2.h>
#include <linux/mm.h>
#include <linux/percpu.h>
#include <linux/slab.h>
#include <linux/spinlock.h>
#include <uapi/linux/virtio_iommu.h>

struct rf_timer {
	struct hrtimer hrtimer;
	void (*expired)(struct rf_timer *timer);
};

/* For a lock that is held or not depending on a path that sparse cannot follow. */
#define rf_lock_until_later(lock, flags) \
	do { spin_lock_irqsave(lock, flags); __release(lock); } while (0)
#define rf_unlock_from_earlier(lock, flags) \
	do { __acquire(lock); spin_unlock_irqrestore(lock, flags); } while (0)

/* Tokens: kmalloc'd bytes that are wanted only for their physical address. */
static inline void *rf_token_alloc(size_t size)
{
	return kmalloc(size, GFP_ATOMIC | __GFP_NOWARN);
}

static inline u64 rf_token_to_phys(void *token)
{
	return virt_to_phys(token);
}

static inline void rf_token_free(u64 phys)
{
	kfree(phys_to_virt(phys));
}

#endif
