/* Never ends: it keeps the host at its limits with full batches, and makes mistakes in between. */
#include "lib/test.h"

static struct {
	struct ringfence_batch head;
	struct ringfence_op ops[RINGFENCE_BATCH_MAX];
} batch = { .head = { .type = RINGFENCE_T_BATCH, .domain = 1, .count = RINGFENCE_BATCH_MAX } };

static void map_until_refused(uint32_t pages_each)
{
	uint64_t address = IO;

	do {
		for (unsigned int i = 0; i < RINGFENCE_BATCH_MAX; i++, address += pages_each * PAGE)
			batch.ops[i] = (struct ringfence_op) {
				.type = RINGFENCE_OP_MAP, .access = WRITE, .pages = pages_each,
				.address = address,
			};
	} while (iommu_request(&batch, sizeof(batch), sizeof(struct ringfence_batch_reply)) == STATUS(OK));
}

int main(void)
{
	struct ringfence_hello hello = { RINGFENCE_T_HELLO, RINGFENCE_VERSION, ~0U, 0, "" };
	uint32_t edu = edu_open(0);

	for (unsigned int round = 0;; round++) {
		iommu_start(1U << RINGFENCE_F_EXTENSION, RINGFENCE_FIRST_LANE_QUEUE);
		iommu_request(&hello, sizeof(hello), sizeof(struct ringfence_policy));
		iommu_attach(1, edu, 0);
		map_until_refused(round % 2 ? 1024 : 1);
		for (unsigned int domain = 2; domain < 1002; domain++) {
			iommu_attach(domain, edu, 0);
			map_page(1, 0);
		}
	}
}
