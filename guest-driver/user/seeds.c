// SPDX-License-Identifier: GPL-2.0
/* PROGRAM FIRST_SEED COUNT */
#include <signal.h>
#include <unistd.h>

#include "seeds.h"

#define DEADLINE_SECONDS 120

static u64 seed;

static void name_the_seed(int signal)
{
	dprintf(STDERR_FILENO, "seed %llu %s\n", seed, signal == SIGALRM ? "hangs" : "fails");
	_exit(1);
}

int main(int argc, char **argv)
{
	u64 first, count;

	check(argc == 3);
	first = strtoull(argv[1], NULL, 0);
	count = strtoull(argv[2], NULL, 0);
	signal(SIGABRT, name_the_seed);
	signal(SIGALRM, name_the_seed);
	for (seed = first; seed < first + count; seed++) {
		alarm(DEADLINE_SECONDS);
		run_seed(seed);
	}
	printf("%s: %llu seeds pass\n", argv[0], count);
	return 0;
}
