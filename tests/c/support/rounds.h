/* The length and the randomness of seeded cases. */
#ifndef SUPPORT_ROUNDS_H
#define SUPPORT_ROUNDS_H

#include "check.h"

/* SOFTHCA_TEST_ROUNDS, or else `usual`. */
long test_rounds(long usual);

/* The next of this thread's numbers, which follow from SOFTHCA_TEST_SEED (1 unless it is set). */
uint64_t random_below(uint64_t limit);

/* Gives this thread other numbers than the threads and processes that name another stream. */
void random_stream(uint64_t stream);

#endif
