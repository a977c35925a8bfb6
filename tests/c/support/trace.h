/* Has one process of a case watch what its peer executes. */
#ifndef SUPPORT_TRACE_H
#define SUPPORT_TRACE_H

#include "peer.h"

/* The watched process calls these around what is to be counted. Only that thread is watched. */
void watched_from_here(struct peer *watcher);
void watched_until_here(void);

/* Meanwhile its peer calls one of these. Reading the clock counts for nothing. */
int count_instructions(struct peer *watched);
int count_successful_calls(struct peer *watched, long number, uint64_t first_argument);

/*
 * Whether a single-stepped process is in the vDSO. Reading the clock starts again at every tick, so
 * it must be stepped through quickly.
 */
bool is_reading_the_clock(const struct peer *stepped);

#endif
