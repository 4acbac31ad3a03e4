// SPDX-License-Identifier: GPL-2.0
/*
 * RDMA's on-demand paging never syncs. So hmm_dma_map_alloc(), in kernels that have it, refuses any
 * device that needs syncs, as a NIC whose packets are copied does. But we map those pages in place.
 * Linux has no way to be told that, so the function is shown a stand-in that needs no syncs.
 */
#include <linux/kprobes.h>

#include "groups.h"

static struct device stand_in = { .dma_ops = &rf_dma_ops };
static bool is_registered;

/* False where every buffer is copied or checked. Linux is right to refuse paging there. */
static bool maps_in_place(struct device *dev)
{
	struct rf_settings settings = {
		.policy = READ_ONCE(rf_group_of(dev)->frontend->settings.policy),
	};

	return rf_settings_exposure(&settings) & RINGFENCE_EXPOSES_UNCOPIED;
}

static int show_stand_in(struct kprobe *probe, struct pt_regs *registers)
{
	struct device *dev = (struct device *)registers->di;

	if (rf_serves(dev) && maps_in_place(dev))
		registers->di = (unsigned long)&stand_in;
	return 0;
}

static struct kprobe probe = { .symbol_name = "hmm_dma_map_alloc", .pre_handler = show_stand_in };

void rf_paging_allow(void)
{
	rf_set_skips_syncs(&stand_in, true);
	/* Registering fails in a kernel without the function, which needs no help. */
	is_registered = IS_ENABLED(CONFIG_INFINIBAND_ON_DEMAND_PAGING) && !register_kprobe(&probe);
}

void rf_paging_leave(void)
{
	if (is_registered)
		unregister_kprobe(&probe);
}
