/* Waits, with a deadline, for completions, events and anything else that comes in its own time. */
#ifndef SUPPORT_WAIT_H
#define SUPPORT_WAIT_H

#include <infiniband/verbs.h>

#include "check.h"

/* Only a hang should take this long. */
#define DEADLINE_MS 20000

/* How long to watch for something that must not happen. */
#define QUIET_MS 20

/* A QP's `timeout` that a test can wait out: 67 ms, or a second under valgrind. */
uint8_t short_timeout(void);

/* CLOCK_MONOTONIC. */
uint64_t now_ns(void);

void sleep_ms(unsigned int ms);

/* One turn of a wait that began at `start`: lets others run, and fails after the deadline. */
void keep_waiting(const char *where, const char *what, uint64_t start);

#define WAIT_UNTIL(condition) \
	for (uint64_t start_ = now_ns(); !(condition);) keep_waiting(HERE, #condition, start_)

/* Takes one completion if there is one. With extended_api the CQ must be an ibv_cq_ex. */
bool poll_wc(struct ibv_cq *cq, struct ibv_wc *wc);

/* The next completion, whatever it is. */
#define WAIT_WC(cq) wait_wc(HERE, cq)

/* The next completion, which must have this id and status. */
#define EXPECT_WC(cq, wr_id, status) expect_wc(HERE, cq, wr_id, status)
#define EXPECT_SUCCESS(cq, wr_id) EXPECT_WC(cq, wr_id, IBV_WC_SUCCESS)
#define EXPECT_NO_WC(cq) expect_no_wc(HERE, cq)

/* The next event on the CQ's channel must be for this CQ. It is acknowledged. */
#define EXPECT_CQ_EVENT(cq) expect_cq_event(HERE, cq)
#define EXPECT_NO_CQ_EVENT(channel) expect_unreadable(HERE, (channel)->fd, "a CQ event")

/* The next asynchronous event, which must have this type. It is acknowledged. */
#define EXPECT_ASYNC_EVENT(context, type) expect_async_event(HERE, context, type)
#define EXPECT_NO_ASYNC_EVENT(context) \
	expect_unreadable(HERE, (context)->async_fd, "an asynchronous event")

bool is_readable(int fd, int timeout_ms);

struct ibv_wc wait_wc(const char *where, struct ibv_cq *cq);
struct ibv_wc expect_wc(const char *where, struct ibv_cq *cq, uint64_t wr_id,
			enum ibv_wc_status status);
void expect_no_wc(const char *where, struct ibv_cq *cq);
void expect_cq_event(const char *where, struct ibv_cq *cq);
struct ibv_async_event expect_async_event(const char *where, struct ibv_context *context,
					  enum ibv_event_type type);
void expect_unreadable(const char *where, int fd, const char *what);

#endif
