#include "report.h"

static unsigned int tests, failures;

static void print(const char *text)
{
	while (*text)
		outb(0x3f8, *text++);
}

static void print_number(unsigned int number)
{
	if (number >= 10)
		print_number(number / 10);
	outb(0x3f8, '0' + number % 10);
}

void report(bool passed, const char *what)
{
	tests++;
	failures += !passed;
	print(passed ? "PASS: " : "FAIL: ");
	print(what);
	print("\n");
}

int report_summary(void)
{
	print("SUMMARY: ");
	print_number(tests);
	print(" tests");
	if (failures) {
		print(", ");
		print_number(failures);
		print(" unexpected failures");
	}
	print("\n");
	return !!failures;
}
