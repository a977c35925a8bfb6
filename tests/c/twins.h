/* Each case that includes this is two programs: one with a bug, if BUG is set, and its twin. */
#ifndef TWINS_H
#define TWINS_H

#include "support/test.h"

#define BUG (getenv("BUG") != NULL)

/* The next completion must have this status in the buggy program, and succeed in its twin. */
#define EXPECT_IF_BUG(cq, wr_id, status) EXPECT_WC(cq, wr_id, BUG ? (status) : IBV_WC_SUCCESS)

#endif
