/* Eight threads in each of two processes post, poll, register and destroy at once. */
#include <pthread.h>
#include <stdatomic.h>

#include "support/rounds.h"
#include "support/srq.h"
#include "support/test.h"

#define THREADS 8
#define SLICE (16 * KIB)
#define RECEIVES 16

/* In the buffer: a slice for each of the peer's threads, the receives, and a counter. */
#define RECEIVE_AT(id) ((THREADS + (id)) * SLICE)
#define COUNTER_AT RECEIVE_AT(2 * RECEIVES)

/* Every thread uses its QP and polls its CQs. The SRQ is for the QPs that threads make. */
static struct endpoint *common;
static struct ibv_srq *srq;

/* The sums of the seeds of the messages, by whether they used the SRQ. */
static _Atomic uint64_t sent[2], received[2], additions;

/* How many of each thread's messages have come through the SRQ. Their seeds name the thread. */
static _Atomic uint32_t arrivals[THREADS];

struct worker {
	int index;
	pthread_t thread;
	struct buffer buffer;
	/* Set by whichever thread polls the completion. */
	_Atomic uint64_t completions;
};

static void post_receive(uint64_t id)
{
	if (id < RECEIVES)
		post_recv(common, id, RECEIVE_AT(id), SLICE);
	else
		CHECK_OK(post_srq_recv(common, srq, id, RECEIVE_AT(id), SLICE));
}

static void poll_both(void)
{
	struct ibv_wc wc;

	if (poll_wc(common->send_cq, &wc)) {
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		((struct worker *)wc.wr_id)->completions++;
	}
	if (poll_wc(common->recv_cq, &wc)) {
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		CHECK_PATTERN(common->buffer.data + RECEIVE_AT(wc.wr_id), wc.byte_len, wc.imm_data);
		post_receive(wc.wr_id);
		received[wc.wr_id >= RECEIVES] += wc.imm_data;
		arrivals[wc.imm_data % THREADS] += wc.wr_id >= RECEIVES;
	}
}

#define POLL_UNTIL(condition) WAIT_UNTIL((poll_both(), condition))

static void complete(struct worker *me, struct ibv_qp *qp, struct ibv_send_wr *wr)
{
	uint64_t before = me->completions;

	wr->wr_id = (uintptr_t)me;
	CHECK_OK(post_wr(qp, wr));
	POLL_UNTIL(me->completions != before);
	CHECK_EQ(me->completions, before + 1);
}

static void send_message(struct worker *me, struct endpoint *ep)
{
	struct ibv_sge sge = buffer_sge(&me->buffer, 0, random_below(SLICE >> random_below(12)));
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND_WITH_IMM, 0, &sge, 0);

	wr.imm_data = (1 + random_below(1 << 28)) * THREADS + me->index;
	fill_pattern(me->buffer.data, sge.length, wr.imm_data);
	complete(me, ep->qp, &wr);
	sent[ep != common] += wr.imm_data;
}

/* Long runs let a thread become the home of the QP's locks, which the others then take away. */
static void add_to_counter(struct worker *me, int times)
{
	struct ibv_sge sge = buffer_sge(&me->buffer, 0, 8);
	struct ibv_send_wr wr = make_wr(common, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &sge, COUNTER_AT);

	wr.wr.atomic.compare_add = 1;
	for (int i = 0; i < times; i++, additions++)
		complete(me, common->qp, &wr);
}

static void write_and_read_new_regions(struct worker *me)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	uint64_t seed = random_below(UINT32_MAX), size = 1 + random_below(SLICE);

	FOR_EACH(opcode, opcodes) {
		struct buffer buffer = buffer_create(common->pd, size, random_below(2), ACCESS_ALL);
		struct ibv_sge sge = buffer_sge(&buffer, 0, size);
		struct ibv_send_wr wr = make_wr(common, *opcode, 0, &sge, me->index * SLICE);

		if (*opcode == IBV_WR_RDMA_WRITE)
			fill_pattern(buffer.data, size, seed);
		complete(me, common->qp, &wr);
		CHECK_PATTERN(buffer.data, size, seed);
		buffer_destroy(&buffer);
	}
}

/* The QP talks to itself, through the CQs and the SRQ that the other threads are using. */
static void use_a_new_qp(struct worker *me)
{
	struct endpoint *ep = endpoint_on_srq(common, srq);
	uint32_t before = arrivals[me->index];

	ep->remote = endpoint_address(ep);
	bring_up(ep);
	send_message(me, ep);
	/* Destroying the QP would purge its message if that were still in the CQ. */
	POLL_UNTIL(arrivals[me->index] != before);
	CHECK_OK(ibv_destroy_qp(ep->qp));
	free(ep);
}

static void *work(void *argument)
{
	struct worker *me = argument;

	random_stream(1 + me->index + THREADS * common->initiator);
	me->buffer = buffer_create(common->pd, SLICE, 0, ACCESS_ALL);
	for (long round = test_rounds(40); round; round--) {
		switch (random_below(5)) {
		case 0:
			send_message(me, common);
			break;
		case 1:
			add_to_counter(me, random_below(30) ? 1 : 300);
			break;
		case 2:
			write_and_read_new_regions(me);
			break;
		case 3:
			use_a_new_qp(me);
			break;
		default:
			endpoint_close(endpoint_open(OPTIONS(.channel = true, .size = KIB)));
		}
	}
	buffer_destroy(&me->buffer);
	return NULL;
}

/* Goes on taking the peer's messages until it gives its value. */
static uint64_t swap_while_polling(uint64_t mine)
{
	uint64_t theirs;

	peer_send(common->peer, &mine, sizeof(mine));
	while (!is_readable(common->peer->socket, 1))
		poll_both();
	peer_recv(common->peer, &theirs, sizeof(theirs));
	return theirs;
}

TEST_EACH_API(eight_at_once, each_mode)
{
	struct worker workers[THREADS] = {};
	uint64_t theirs;

	common = connect_pair(OPTIONS(.size = COUNTER_AT + 8));
	srq = create_srq(common);
	memset(common->buffer.data + COUNTER_AT, 0, 8);
	for (int id = 0; id < 2 * RECEIVES; id++)
		post_receive(id);
	peer_sync(common->peer);

	FOR_EACH(worker, workers) {
		worker->index = worker - workers;
		CHECK_OK(pthread_create(&worker->thread, NULL, work, worker));
	}
	FOR_EACH(worker, workers)
		CHECK_OK(pthread_join(worker->thread, NULL));

	theirs = swap_while_polling(sent[0]);
	POLL_UNTIL(received[0] == theirs);
	CHECK_EQ(received[1], sent[1]);
	theirs = swap_while_polling(additions);
	CHECK_EQ(*(uint64_t *)(common->buffer.data + COUNTER_AT), theirs);
	CHECK_OK(ibv_destroy_srq(srq));
	endpoint_close(common);
}
