/* ringfence's extension: HELLO, and batches on a vCPU's own queue. */
#include "lib/test.h"

static struct {
	struct ringfence_batch head;
	struct ringfence_op ops[8];
} batch = { .head = { .type = RINGFENCE_T_BATCH, .domain = 1 } };

static void add(uint8_t type, unsigned int n)
{
	batch.ops[batch.head.count++] = (struct ringfence_op) {
		.type = type, .access = WRITE, .pages = 1,
		.address = IO + n * PAGE, .phys = PHYS(pages[n]),
	};
}

static bool ends_with(int status, uint8_t done)
{
	int found = iommu_request(&batch, sizeof(batch), sizeof(struct ringfence_batch_reply));

	batch.head.count = 0;
	return found == status && iommu_reply[0] == done;
}

int main(void)
{
	struct ringfence_hello hello = { RINGFENCE_T_HELLO, RINGFENCE_VERSION, ~0U, 0, "" };
	const struct ringfence_policy *policy = (void *)iommu_reply;
	uint32_t edu = edu_open(0);

	iommu_start(0, 0);
	report(iommu_request(&hello, sizeof(hello), sizeof(*policy)) == NO_REPLY,
	       "the extension is unknown unless it was negotiated");
	iommu_start(1U << RINGFENCE_F_EXTENSION, RINGFENCE_FIRST_LANE_QUEUE + 1);
	report(iommu_attach(1, edu, 0) == STATUS(UNSUPP), "an attach before HELLO: UNSUPP");
	report(iommu_request(&hello, sizeof(hello), sizeof(*policy)) == STATUS(OK) &&
	       policy->id == RINGFENCE_POLICY_SHARED && policy->deferred && policy->flush_batch == 7,
	       "HELLO gets the operator's policy");
	report(iommu_request(&hello, sizeof(hello), sizeof(*policy)) == STATUS(INVAL),
	       "a second HELLO: INVAL");
	iommu_attach(1, edu, 0);

	add(RINGFENCE_OP_MAP, 0);
	add(RINGFENCE_OP_MAP, 1);
	add(RINGFENCE_OP_UNMAP, 0);
	report(ends_with(STATUS(OK), 3) && !reaches_page(edu, 0) && reaches_page(edu, 1),
	       "a batch is applied in order");
	add(RINGFENCE_OP_MAP, 2);
	add(RINGFENCE_OP_MAP, 1);
	add(RINGFENCE_OP_MAP, 3);
	report(ends_with(STATUS(INVAL), 1) && reaches_page(edu, 2) && !reaches_page(edu, 3),
	       "it stops at its first failure");
	add(RINGFENCE_OP_MAP_RAM, 4);
	report(ends_with(STATUS(UNSUPP), 0), "only direct-map may map all RAM at once");
	batch.head.count = 9;
	report(ends_with(STATUS(INVAL), 0), "a batch that is shorter than its count: INVAL");
	return report_summary();
}
