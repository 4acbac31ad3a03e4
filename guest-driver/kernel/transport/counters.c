// SPDX-License-Identifier: GPL-2.0
/* The per-CPU counters, which the host reads in the guest's RAM. */
#include "transport.h"

int rf_counters_share(struct rf_transport *transport)
{
	int cpu, error = 0;

	for_each_possible_cpu(cpu) {
		struct ringfence_share_counters request = {
			.type = cpu_to_le32(RINGFENCE_T_COUNTERS),
			.cpu = cpu_to_le32(cpu),
			.phys = cpu_to_le64(slow_virt_to_phys(per_cpu_ptr(transport->link.counters,
									  cpu))),
			.size = cpu_to_le32(sizeof(struct ringfence_counters)),
		};

		error = error ?: rf_request(transport, &request, sizeof(request), NULL, 0);
	}
	return error;
}

u64 rf_counters_sum(struct rf_link *link, size_t offset)
{
	return rf_sum((long __percpu *)((u8 __percpu *)link->counters + offset));
}
