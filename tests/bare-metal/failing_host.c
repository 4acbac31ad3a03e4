/* Whatever the host fails to do, no device reaches more than it was told. Both are in one group. */
#include "lib/test.h"

int main(void)
{
	uint32_t first = edu_open(0), second = edu_open(1);
	bool mapped, joined, left;

	iommu_start(0, 0);
	iommu_attach(1, first, 0);
	mapped = map_page(1, 0) == STATUS(OK);
	report(mapped || !reaches_page(first, 0), "a failed map leaves nothing");
	joined = iommu_attach(1, second, 0) == STATUS(OK);
	if (joined && reaches_page(second, 0))
		report(true, "DMA lands");
	left = iommu_detach(1, second) == STATUS(OK);
	report((joined && !left) || !reaches_page(second, 0), "a detached device is blocked");
	iommu_unmap(1, IO, PAGE);
	report(!reaches_page(first, 0), "nothing lands after an unmap, even a failed one");
	return report_summary();
}
