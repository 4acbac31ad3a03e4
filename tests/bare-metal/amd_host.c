/* A host whose IOMMU has all 64 bits of addresses, with a hole below 1 TiB. */
#include "lib/test.h"

#define TIB (1ULL << 40)
#define LAST_PAGE (0ULL - PAGE)

static const uint64_t addresses[] = { IO, TIB, 1ULL << 63, LAST_PAGE - PAGE };
#define COUNT (sizeof(addresses) / sizeof(addresses[0]))

static void map_all(uint32_t edu, uint32_t domain)
{
	iommu_attach(domain, edu, 0);
	for (unsigned int i = 0; i < COUNT; i++)
		report(iommu_map(domain, addresses[i], PAGE, PHYS(pages[i]), WRITE) == STATUS(OK) &&
		       edu_reaches(edu, addresses[i], pages[i]), "a mapping works");
}

static bool reaches_any(uint32_t edu)
{
	bool reaches = false;

	for (unsigned int i = 0; i < COUNT; i++)
		reaches |= edu_reaches(edu, addresses[i], pages[i]);
	return reaches;
}

int main(void)
{
	uint32_t edu = edu_open(0);

	iommu_start(0, 0);
	report(iommu_config->input_range.end == LAST_PAGE - 1, "the last page is not offered");
	map_all(edu, 1);
	report(iommu_map(1, LAST_PAGE, PAGE, 0, READ) == STATUS(RANGE), "nor can it be mapped");

	iommu_start(0, 0);
	iommu_attach(1, edu_open(0), 0);
	report(!reaches_any(edu), "a reset leaves no mapping");

	map_all(edu, 1);
	iommu_attach(2, edu, 0);
	report(!reaches_any(edu), "nor does a move to another domain");

	map_all(edu, 2);
	report(iommu_unmap(2, 0, 0) == STATUS(OK) && !reaches_any(edu), "nor an unmap of all 64 bits");
	return report_summary();
}
