/* SPDX-License-Identifier: GPL-2.0 */
/* The host as a table of pages. It fails the test at any request that a real one would refuse. */
#ifndef RF_MODEL_HOST_H
#define RF_MODEL_HOST_H

#include "../core/space.h"

/* Maps beyond `max_pages` get NOMEM. */
void host_reset(const struct rf_geometry *geometry, u64 ram_pages, u64 max_pages);
/* These two come after a doorbell, so queued maps are applied first. */
bool host_translates(u64 io_page, u64 pfn, u32 access);
/* The memory at this address. The device must have at least this access to it. */
u8 *host_memory(u64 address, u32 access);
/* How often this thread has had the host recall a grant. */
extern _Thread_local u64 host_recalls;
/* How many I/O pages lead to this page with exactly this access. All RAM's window is left out. */
u32 host_aliases(u64 pfn, u32 access);
/* From now on, only the use of a map with no other access makes the host look at the map queues. */
void host_trap(u32 access);
u64 host_pages(void);
bool host_has_all_ram(void);

#endif
