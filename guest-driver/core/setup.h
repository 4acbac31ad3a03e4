/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A domain's life, and its changes of policy. These calls may sleep, and no two for one link may
 * run at once. Buffers are mapped and unmapped meanwhile.
 */
#ifndef RF_SETUP_H
#define RF_SETUP_H

#include "policy.h"

/* As an exposure. */
#define RF_EVERY_BUFFER (~0U)

/* The host must know domain `id` already. Maps fail until it has adopted a policy. */
int rf_domain_init(struct rf_domain *domain, struct rf_link *link, u32 id,
		   const struct rf_geometry *geometry, const struct rf_settings *settings);
void rf_domain_destroy(struct rf_domain *domain);

/* Gets the stores that these settings need. If they are not adopted, a sweep drops them. */
int rf_domain_prepare(struct rf_domain *domain, const struct rf_settings *settings);
/* Sends new maps to the prepared stores, and retires the others. */
void rf_domain_adopt(struct rf_domain *domain, const struct rf_settings *settings);
/* Maps fail from now on, until the next adoption. */
void rf_domain_close(struct rf_domain *domain);
/* Closes it, and unmaps its stores that have any of this exposure. Returns their buffers. */
long rf_domain_drop(struct rf_domain *domain, u32 exposure);
/* For after a reset of the host, once that has the domain's mappings again. */
int rf_domain_wake(struct rf_domain *domain);
/* RAM has been added. What a store cannot take of it is mapped buffer by buffer. */
int rf_domain_grow(struct rf_domain *domain, u64 ram_pages);
/* Gives back what is left over. With `ages`, RF_AGINGS_PER_IDLE_TIME times in each idle time. */
void rf_domain_sweep(struct rf_domain *domain, bool ages);

/* All that any buffer exposes under these settings. */
u32 rf_settings_exposure(const struct rf_settings *settings);
/* The domain's buffers that have any of this exposure. */
long rf_domain_buffers(struct rf_domain *domain, u32 exposure);
/* Those of them that were there when its NICs were last seen closed. */
long rf_domain_lasting(struct rf_domain *domain, u32 exposure);
/* The domain's NICs are closed now. This call may run beside the others. */
void rf_domain_note_closed(struct rf_domain *domain);

#endif
