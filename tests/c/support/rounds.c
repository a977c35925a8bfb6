/* Reads a seeded case's variables, and draws its numbers by SplitMix64. */
#include "rounds.h"

static __thread uint64_t state;
static __thread bool started;

long test_rounds(long usual)
{
	const char *text = getenv("SOFTHCA_TEST_ROUNDS");

	return text ? atol(text) : usual;
}

static uint64_t mix(uint64_t value)
{
	value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
	value = (value ^ value >> 27) * 0x94d049bb133111eb;
	return value ^ value >> 31;
}

void random_stream(uint64_t stream)
{
	state = mix(mix(strtoull(getenv("SOFTHCA_TEST_SEED") ?: "1", NULL, 0)) + stream);
	started = true;
}

uint64_t random_below(uint64_t limit)
{
	if (!started)
		random_stream(0);
	return mix(state += 0x9e3779b97f4a7c15) % limit;
}
