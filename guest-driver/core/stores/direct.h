/* SPDX-License-Identifier: GPL-2.0 */
/* A window in which all RAM is mapped. It counts its buffers, and knows no more of them. */
#ifndef RF_DIRECT_H
#define RF_DIRECT_H

#include "../store.h"

struct rf_direct {
	struct rf_store store;
	/* In bytes. Both are 0 if the host's addresses had no room for the window. */
	u64 base, size;
};

extern const struct rf_store_ops rf_direct;

/* 0 if the buffer is in RAM that came later, or the device cannot reach the window. */
static inline u64 rf_direct_map(struct rf_store *store, const struct rf_map_request *request,
				const struct rf_segment *segment)
{
	const struct rf_direct *direct = container_of(store, struct rf_direct, store);
	u64 last = segment->phys + (segment->size ?: 1) - 1;

	if (last >= direct->size || direct->base + last > request->dma_mask)
		return 0;
	return rf_store_hold(store, direct->base + segment->phys);
}

#endif
