/* SPDX-License-Identifier: GPL-2.0 */
/* Every policy that is built in. */
#ifndef RF_CATALOG_H
#define RF_CATALOG_H

#include "policy.h"

/* Each is a file in policies/, which defines rf_policy_NAME. */
#define RF_POLICIES(X) \
	X(direct_map) \
	X(single_use) \
	X(shared) \
	X(persistent) \
	X(software) \
	X(bounce) \
	X(recycle)

#define RF_DECLARE_POLICY(name) extern const struct rf_policy rf_policy_##name;
RF_POLICIES(RF_DECLARE_POLICY)

/* Bit n: policy n is built in. */
u32 rf_policy_mask(void);
/* Takes the host's reply to HELLO or BEGIN. A failure changes nothing. */
int rf_settings_read(struct rf_settings *settings, const struct ringfence_policy *reply);

#endif
