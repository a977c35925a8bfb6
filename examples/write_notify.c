/*
 * A ping-pong between two processes by write with notify. Each side waits on one word of its own
 * memory: it posts no receives, and polls only for its own writes.
 */
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>

#include "endpoint.h"

#define ROUNDS 200

struct shared {
	_Alignas(64) _Atomic uint32_t notify;	/* the notify region: one word */
	_Alignas(64) uint64_t incoming;
	_Alignas(64) uint64_t outgoing;
};

static struct endpoint endpoint;
static struct address peer;
static struct shared *shared;

/* Writes number to the peer's `incoming`, and then round to its `notify`. */
static void send_number(uint8_t round, uint64_t number)
{
	struct ibv_qp_ex *qp = endpoint.qp_ex;

	shared->outgoing = number;
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	softhcadv_wr_write_notify(qp, peer.rkey, peer.buffer + offsetof(struct shared, incoming),
				  0, round);
	ibv_wr_set_sge(qp, endpoint.mr->lkey, (uintptr_t)&shared->outgoing, sizeof(number));
	check(ibv_wr_complete(qp), "ibv_wr_complete");
	wait_for_completion(endpoint.qp->send_cq);
}

static uint64_t receive_number(uint8_t round)
{
	/* Acquire: once the value is seen, so is the whole payload. */
	while (atomic_load_explicit(&shared->notify, memory_order_acquire) != round)
		;
	return shared->incoming;
}

int main(void)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = QUEUE_DEPTH };
	struct softhcadv_cq_init_attr dv_attr = {
		.comp_mask = SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS,
		.create_flags = SOFTHCADV_CQ_CREATE_ENABLE_NOTIFY,
		.notify_mode = SOFTHCADV_CQ_NOTIFY_MODE_4B_ALIGN,
	};
	int sock;
	pid_t child = fork_peer(&sock);
	struct ibv_context *context = open_softhca();
	struct ibv_cq_ex *cq;
	uint64_t number = 0;

	/* Any memory would do. Peers map this kind, which is the fastest way to reach it. */
	shared = check_new(softhcadv_alloc(context, sizeof(*shared)), "softhcadv_alloc");
	atomic_init(&shared->notify, 0);

	/* Notifies land in the region that the queue pair's receive CQ names. */
	check(softhcadv_reg_notify(context, (void *)&shared->notify, sizeof(shared->notify),
				   &dv_attr.notify_idx), "softhcadv_reg_notify");
	cq = check_new(softhcadv_create_cq_ex(context, &attr, &dv_attr), "softhcadv_create_cq_ex");
	endpoint_init(&endpoint, ibv_cq_ex_to_cq(cq), shared, sizeof(*shared));
	peer = endpoint_connect_over(&endpoint, sock);

	/* Each side adds one to the number that it got. */
	for (int round = 1; round <= ROUNDS; round++) {
		if (child) {
			send_number(round, number + 1);
			number = receive_number(round);
		} else {
			send_number(round, receive_number(round) + 1);
		}
	}

	if (child)
		printf("%d round trips counted to %llu\n", ROUNDS, (unsigned long long)number);
	exit_with_peer(child, sock);
}
