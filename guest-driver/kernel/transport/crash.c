// SPDX-License-Identifier: GPL-2.0
/* Telling the host of a panic. It is one write to a register, so no lock or queue has to work. */
#include <linux/crash_dump.h>
#include <linux/kexec.h>
#include <linux/panic.h>
#include <linux/panic_notifier.h>
#include <linux/virtio_config.h>

#include "transport.h"

/* This does not use virtio_cwrite8(), which may sleep. */
static void tell_host(struct virtio_device *vdev, u8 crash)
{
	vdev->config->set(vdev, RINGFENCE_CONFIG_OFFSET + offsetof(struct ringfence_config, crash),
			  &crash, sizeof(crash));
}

static int on_panic(struct notifier_block *notifier, unsigned long code, void *message)
{
	struct rf_transport *transport = container_of(notifier, struct rf_transport, on_panic);
	u8 crash = RINGFENCE_CRASH_PANIC | (panic_timeout ? 0 : RINGFENCE_CRASH_FOR_GOOD);

	tell_host(transport->vdev, kexec_crash_loaded() ? RINGFENCE_CRASH_DUMP : crash);
	return NOTIFY_DONE;
}

void rf_crash_watch(struct rf_transport *transport)
{
	/* Unless it is told otherwise, Linux starts kdump's kernel ahead of every notifier. */
	tell_host(transport->vdev, is_kdump_kernel() ? RINGFENCE_CRASH_DUMP : 0);
	transport->on_panic.notifier_call = on_panic;
	atomic_notifier_chain_register(&panic_notifier_list, &transport->on_panic);
}

void rf_crash_unwatch(struct rf_transport *transport)
{
	atomic_notifier_chain_unregister(&panic_notifier_list, &transport->on_panic);
}
