/* direct-map, as a driver of plain virtio-iommu sees it. */
#include "lib/test.h"

static bool reaches_all_ram(uint32_t edu)
{
	return edu_reaches(edu, PHYS(pages[0]), pages[0]);
}

int main(void)
{
	uint32_t edu = edu_open(0);

	report(reaches_all_ram(edu), "all RAM is reachable without a driver");
	iommu_start(0, 0);
	report(iommu_config->bypass == 1 && reaches_all_ram(edu), "and while the device is detached");
	report(iommu_attach(1, edu, 0) == STATUS(OK) && !reaches_all_ram(edu), "but not in a domain");
	report(iommu_attach(2, edu, VIRTIO_IOMMU_ATTACH_F_BYPASS) == STATUS(OK) && reaches_all_ram(edu),
	       "unless that is a bypass domain");
	report(map_page(2, 0) == STATUS(INVAL), "a map in a bypass domain: INVAL");
	iommu_config->bypass = 0;
	report(iommu_detach(2, edu) == STATUS(OK) && !reaches_all_ram(edu), "a driver can end bypass");
	return report_summary();
}
