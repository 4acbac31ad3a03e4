/* SPDX-License-Identifier: GPL-2.0 */
/* Seeded random numbers (SplitMix64), a sequence for each thread. */
#ifndef RF_RANDOM_H
#define RF_RANDOM_H

#include "port.h"

static _Thread_local u64 random_state;

static inline u64 random_below(u64 limit)
{
	u64 mixed = random_state += 0x9e3779b97f4a7c15ULL;

	mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9ULL;
	mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebULL;
	return (mixed ^ mixed >> 31) % limit;
}

static inline bool one_in(u64 n)
{
	return !random_below(n);
}

#endif
