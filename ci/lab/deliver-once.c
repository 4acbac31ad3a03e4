// SPDX-License-Identifier: Apache-2.0
/*
 * A plug-in for the AMD host's QEMU. Its vmrun delivers an injected interrupt at once, but leaves it
 * noted as a pending exception. If the CPU's thread is woken before the guest's next exit, it comes
 * again, even with interrupts off, and the guest deadlocks. So this forgets each that was delivered.
 */
#include <stdint.h>

#define DISCON_INTERRUPT 1

/* The start of a VMStateDescription. */
struct state_description {
	const char *name;
	int flags_versions_and_priority[4];
	/* For a CPU, all that this does is to clear its pending exception. */
	int (*before_load)(void *cpu);
};

/* QEMU exports the first two for its own modules. */
extern const struct state_description vmstate_cpu_common;
void *qemu_get_cpu(int index);
void qemu_plugin_register_vcpu_discon_cb(uint64_t id, int type, void (*on_event)(void), void *data);

int qemu_plugin_version = 7;

/* That host has one CPU. */
static void forget_the_interrupt(void)
{
	vmstate_cpu_common.before_load(qemu_get_cpu(0));
}

int qemu_plugin_install(uint64_t id)
{
	qemu_plugin_register_vcpu_discon_cb(id, DISCON_INTERRUPT, forget_the_interrupt, 0);
	return 0;
}
