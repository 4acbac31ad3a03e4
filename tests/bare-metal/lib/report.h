/* Results on the serial port, in the format of kvm-unit-tests. */
#pragma once

#include "machine.h"

void report(bool passed, const char *what);
/* Returns the code for main() to return. */
int report_summary(void);
