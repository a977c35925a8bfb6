/*
 * A second process that does as it is told, so that a case can be written from the side of the
 * target alone. It ends with the process that started it.
 */
#ifndef SUPPORT_REMOTE_H
#define SUPPORT_REMOTE_H

#include "test.h"

/* One operation, from the start of the remote's own buffer. */
struct request {
	enum ibv_wr_opcode opcode;
	uint64_t addr;
	/* For SEND_WITH_INV, the key to invalidate. */
	uint32_t rkey;
	uint32_t length;
	/* The pattern that is sent or that a READ must find, or what an atomic adds. */
	uint64_t seed;
	/* For XRC. */
	uint32_t srqn;
	/* For UD, if not QKEY. */
	uint32_t qkey;
};

#define REQUEST(...) (&(struct request){ __VA_ARGS__ })

/* Runs in the remote, on its endpoint. */
typedef uint64_t remote_task(struct endpoint *ep, const struct request *request);

/* Starts a remote, and returns an endpoint that is connected to it. */
struct endpoint *with_remote(const struct options *options);

/* The steps of the above. Connecting again recovers both QPs from an error. */
struct peer *remote_spawn(const struct options *options);
void remote_connect(struct endpoint *ep, struct peer *remote);

/* Runs a task and returns its result, in one step or two. `request` may be NULL. */
uint64_t remote_call(struct endpoint *ep, remote_task *task, const struct request *request);
void remote_start(struct endpoint *ep, remote_task *task, const struct request *request);
uint64_t remote_result(struct endpoint *ep);

/* The task that posts the request and returns the status of its completion. */
remote_task perform;

/* The task after which the remote dies if it reaches memory the copied way. */
remote_task forbid_copies;

/* The task after which the copied way fails with EPERM. */
remote_task deny_copies;

/* The remote performs the request that the arguments describe, with this outcome. */
#define REMOTE_GETS(status, ep, ...) remote_gets(HERE, status, ep, REQUEST(__VA_ARGS__))
#define REMOTE_DOES(ep, ...) REMOTE_GETS(IBV_WC_SUCCESS, ep, __VA_ARGS__)
#define REMOTE_SENDS(ep, size, pattern) \
	REMOTE_DOES(ep, IBV_WR_SEND, .length = size, .seed = pattern)

/* The request must fail with an access error on both sides, which are then connected again. */
#define REMOTE_IS_DENIED(ep, ...) remote_is_denied(HERE, ep, REQUEST(__VA_ARGS__))

/* The remote's WRITE to `addr` must appear at `memory`, and its READ must find what is there. */
#define CHECK_REACHES(ep, addr, rkey, memory, length) \
	check_reaches(HERE, ep, addr, rkey, memory, length)
#define CHECK_CARRIES_DATA(ep, mr) check_carries_data(HERE, ep, mr)

void remote_gets(const char *where, enum ibv_wc_status status, struct endpoint *ep,
		 const struct request *request);
void remote_is_denied(const char *where, struct endpoint *ep, const struct request *request);
void check_reaches(const char *where, struct endpoint *ep, uint64_t addr, uint32_t rkey,
		   void *memory, size_t length);
void check_carries_data(const char *where, struct endpoint *ep, const struct ibv_mr *mr);

#endif
