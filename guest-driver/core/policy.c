// SPDX-License-Identifier: GPL-2.0
#include "policy.h"

#define ADDRESS_OF(policy) &policy,
static const struct rf_policy *const policies[] = { RF_POLICIES(ADDRESS_OF) };

const struct rf_policy *rf_policy_find(u8 id)
{
	for (unsigned int i = 0; i < ARRAY_SIZE(policies); i++)
		if (policies[i]->id == id)
			return policies[i];
	return NULL;
}

u32 rf_policy_mask(void)
{
	u32 mask = 0;

	for (unsigned int i = 0; i < ARRAY_SIZE(policies); i++)
		mask |= 1U << policies[i]->id;
	return mask;
}
