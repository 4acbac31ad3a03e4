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

static inline u64 rf_direct_address(struct rf_store *store, u64 phys)
{
	return container_of(store, struct rf_direct, store)->base + phys;
}

/* False if this byte lies past what is mapped, or the device cannot reach it in the window. */
static inline bool rf_direct_serves(struct rf_store *store, u64 phys, u64 dma_mask)
{
	return phys < smp_load_acquire(&container_of(store, struct rf_direct, store)->size) &&
	       rf_direct_address(store, phys) <= dma_mask;
}

#endif
