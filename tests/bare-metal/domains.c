/* Two devices and two domains. The devices may be in one host group or in two. */
#include "lib/test.h"

int main(void)
{
	uint32_t first = edu_open(0), second = edu_open(1);

	iommu_start(0, 0);
	report(iommu_attach(1, 0x4242, 0) == STATUS(NOENT), "an attach of no endpoint: NOENT");
	report(iommu_attach(1, first, VIRTIO_IOMMU_ATTACH_F_BYPASS) == STATUS(INVAL),
	       "bypass is not on offer: INVAL");
	iommu_attach(1, first, 0);
	map_page(1, 0);
	report(reaches_page(first, 0), "the attached device reaches its domain");
	report(!reaches_page(second, 0), "the other does not");
	report(iommu_attach(1, second, 0) == STATUS(OK) && reaches_page(second, 0),
	       "a device that joins gets the domain's mappings");

	report(iommu_attach(2, second, 0) == STATUS(OK) && !reaches_page(second, 0),
	       "an attach elsewhere takes the old domain's mappings away");
	map_page(2, 1);
	report(reaches_page(second, 1) && !reaches_page(first, 1), "each domain is its own");

	report(iommu_detach(1, second) == STATUS(INVAL), "a detach from the wrong domain: INVAL");
	report(iommu_detach(2, second) == STATUS(OK) && !reaches_page(second, 1),
	       "a detached device is blocked");
	report(map_page(2, 2) == STATUS(NOENT), "a domain ends with its last device");
	report(reaches_page(first, 0), "the first domain is as it was");
	return report_summary();
}
