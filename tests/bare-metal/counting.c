/* The guest of the stored snapshots. It keeps checking that its CPU and its memory agree. */
#include "lib/report.h"

static volatile uint32_t in_memory;

int main(void)
{
	report(true, "it has started");
	for (uint32_t count = 0;; count++, in_memory++)
		if (count % (1 << 24) == 0)
			report(in_memory == count, "it goes on");
}
