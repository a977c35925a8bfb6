/* Creating and polling CQs, and completion timestamps. */
#include <time.h>

#include "support/srq.h"
#include "support/test.h"

MODES(each_mode);

#define TIMESTAMPS \
	(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
#define CQ_EX(context, ...) ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ __VA_ARGS__ })

static struct ibv_poll_cq_attr no_options;

TEST(bad_attributes_are_refused, once, virtio)
{
	struct ibv_context *context = open_device();
	int vectors = context->num_comp_vectors;
	struct ibv_device_attr device;

	CHECK_OK(ibv_query_device(context, &device));
	CHECK_REFUSED(ibv_create_cq(context, 0, NULL, NULL, 0), EINVAL);
	CHECK_REFUSED(ibv_create_cq(context, -1, NULL, NULL, 0), EINVAL);
	CHECK_REFUSED(ibv_create_cq(context, device.max_cqe + 1, NULL, NULL, 0), EINVAL);
	CHECK_REFUSED(ibv_create_cq(context, 1, NULL, NULL, -1), EINVAL);
	CHECK_REFUSED(ibv_create_cq(context, 1, NULL, NULL, vectors), EINVAL);
	CHECK_OK(ibv_destroy_cq(MUST(ibv_create_cq(context, 1, NULL, NULL, vectors - 1))));

	CHECK_REFUSED(CQ_EX(context, .cqe = 0), EINVAL);
	CHECK_REFUSED(CQ_EX(context, .cqe = device.max_cqe + 1), EINVAL);
	CHECK_REFUSED(CQ_EX(context, .cqe = 1, .comp_vector = vectors), EINVAL);
	CHECK_REFUSED(CQ_EX(context, .cqe = 1, .comp_mask = 1 << 20), EINVAL);
	CHECK_REFUSED(CQ_EX(context, .cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
			    .flags = 1 << 20), EINVAL);
	CHECK_REFUSED(CQ_EX(context, .cqe = 1, .wc_flags = IBV_WC_EX_WITH_TM_INFO), EOPNOTSUPP);
	CHECK_REFUSED(CQ_EX(context, .cqe = 1, .wc_flags = 1ull << 40), EOPNOTSUPP);
}

/* The target's receives 0 to count - 1 are complete and not yet polled. */
static struct endpoint *with_completions(int count)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	for (int i = 0; i < count; i++) {
		if (ep->initiator) {
			post_op(ep, IBV_WR_SEND, i, 0, i);
			EXPECT_SUCCESS(ep->send_cq, i);
		} else {
			post_recv(ep, i, 0, KIB);
		}
	}
	peer_sync(ep->peer);
	return ep;
}

TEST(no_phantom_entry, each_mode, virtio)
{
	struct endpoint *ep;
	struct ibv_cq_ex *cq;

	extended_api = true;
	ep = with_completions(1);
	cq = (struct ibv_cq_ex *)ep->recv_cq;
	if (!ep->initiator) {
		/* Through a virtqueue, the sender may see its completion first. */
		WAIT_UNTIL(ibv_start_poll(cq, &no_options) == 0);
		CHECK_EQ(ibv_next_poll(cq), ENOENT);
		ibv_end_poll(cq);
	}
	CHECK_EQ(ibv_start_poll(cq, &no_options), ENOENT);
	CHECK_EQ(ibv_start_poll(cq, &no_options), ENOENT);
}

TEST(a_batch_takes_only_what_it_visited)
{
	struct endpoint *ep;
	struct ibv_cq_ex *cq;
	struct ibv_wc wcs[8];

	extended_api = true;
	ep = with_completions(10);
	cq = (struct ibv_cq_ex *)ep->recv_cq;
	if (ep->initiator)
		return;

	for (int i = 0; i < 3; i++) {
		CHECK_OK(i ? ibv_next_poll(cq) : ibv_start_poll(cq, &no_options));
		CHECK_EQ(cq->wr_id, i);
		CHECK_EQ(ibv_wc_read_byte_len(cq), i);
	}
	ibv_end_poll(cq);

	CHECK_EQ(ibv_poll_cq(ep->recv_cq, 0, wcs), 0);
	CHECK_EQ(ibv_poll_cq(ep->recv_cq, 2, wcs), 2);
	CHECK_EQ(ibv_poll_cq(ep->recv_cq, 6, wcs + 2), 5);
	for (int i = 0; i < 7; i++)
		CHECK_EQ(wcs[i].wr_id, 3 + i);
	CHECK_EQ(ibv_poll_cq(ep->recv_cq, 8, wcs), 0);
}

#define SENDERS 3
#define MESSAGES 20

/* Receives from three processes and the sends back to them all complete on one CQ. */
TEST_EACH_API(one_cq_for_many_qps, each_mode, virtio)
{
	uint64_t next[SENDERS][2] = {};
	struct ibv_qp *qps[SENDERS];
	struct peer *peers[SENDERS];
	struct endpoint *ep;
	int count = 0;

	do
		peers[count] = peer_fork();
	while (peers[count]->is_child && ++count < SENDERS);
	if (count < SENDERS) {
		peers[0] = peers[count];
		count = 1;
	}

	ep = endpoint_open(OPTIONS());
	ep->send_cq = ep->recv_cq = create_cq(ep, 2 * SENDERS * MESSAGES);
	for (int i = 0; i < count; i++) {
		qps[i] = ep->qp = create_qp(ep);
		endpoint_connect(ep, peers[i]);
		for (int id = 0; id < MESSAGES; id++) {
			post_recv(ep, id, KIB, KIB);
			post_op(ep, IBV_WR_SEND, id, 0, 100);
		}
	}
	for (int left = 2 * count * MESSAGES; left; left--) {
		struct ibv_wc wc = WAIT_WC(ep->recv_cq);
		int i = 0;

		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		while (qps[i]->qp_num != wc.qp_num)
			CHECK(++i < count);
		CHECK_EQ(wc.wr_id, next[i][wc.opcode == IBV_WC_RECV]++);
	}
	EXPECT_NO_WC(ep->recv_cq);
}

static uint64_t device_clock(struct ibv_context *context)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	CHECK_OK(ibv_query_rt_values_ex(context, &values));
	CHECK_EQ(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
	return values.raw_clock.tv_sec * 1000000000ull + values.raw_clock.tv_nsec;
}

static uint64_t wall_clock(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

TEST(clock_runs_at_the_advertised_rate, once)
{
	struct ibv_context *context = open_device();
	uint64_t outer = now_ns(), ticks = device_clock(context), inner = now_ns();
	struct ibv_device_attr_ex device;
	double elapsed_ns;

	sleep_ms(50);
	inner = now_ns() - inner;
	ticks = device_clock(context) - ticks;
	outer = now_ns() - outer;

	CHECK_OK(ibv_query_device_ex(context, NULL, &device));
	CHECK_NE(device.completion_timestamp_mask, 0);
	CHECK_NE(device.hca_core_clock, 0);
	elapsed_ns = ticks * 1e6 / device.hca_core_clock;
	CHECK_GE(elapsed_ns, inner * 0.99);
	CHECK_LE(elapsed_ns, outer * 1.01);
}

/* Each side's timestamp lies between two readings of the other's clock, made before any poll. */
TEST(timestamps_tell_when_work_completed)
{
	/* A conversion to wall time may be off by this much. */
	const uint64_t slack_ns = 5000000;
	uint64_t before, after, wall_before, wall_after;
	struct ibv_cq_ex *cq;
	struct endpoint *ep;

	extended_api = true;
	ep = connect_pair(OPTIONS(.wc_flags = TIMESTAMPS, .channel = true));
	cq = (struct ibv_cq_ex *)(ep->initiator ? ep->send_cq : ep->recv_cq);
	CHECK_OK(ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 0));
	post_recv(ep, 1, 0, KIB);
	wall_before = wall_clock();
	before = peer_swap(ep->peer, device_clock(ep->context));

	if (ep->initiator)
		post_op(ep, IBV_WR_SEND, 1, 0, 8);
	EXPECT_CQ_EVENT(ibv_cq_ex_to_cq(cq));
	peer_sync(ep->peer);
	after = peer_swap(ep->peer, device_clock(ep->context));
	wall_after = wall_clock();
	sleep_ms(QUIET_MS);

	CHECK_OK(ibv_start_poll(cq, &no_options));
	CHECK_GE(ibv_wc_read_completion_ts(cq), before);
	CHECK_LE(ibv_wc_read_completion_ts(cq), after);
	CHECK_GE(ibv_wc_read_completion_wallclock_ns(cq), wall_before - slack_ns);
	CHECK_LE(ibv_wc_read_completion_wallclock_ns(cq), wall_after + slack_ns);
	ibv_end_poll(cq);
}

static void flush_receives(struct endpoint *ep, uint64_t id, int count)
{
	move_qp(ep, IBV_QPS_INIT);
	for (int i = 0; i < count; i++)
		post_recv(ep, id, 0, 8);
	move_qp(ep, IBV_QPS_ERR);
}

TEST_EACH_API(entries_of_an_ended_qp_vanish_and_free_their_room, once, virtio)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.depth = 16));
	struct endpoint *other = endpoint_on_srq(ep, NULL);

	flush_receives(ep, 1, 12);
	for (int round = 0; round < 8; round++) {
		flush_receives(other, 2, 2 + round % 3);
		if (round % 2) {
			move_qp(other, IBV_QPS_RESET);
		} else {
			CHECK_OK(ibv_destroy_qp(other->qp));
			other = endpoint_on_srq(ep, NULL);
		}
	}
	flush_receives(other, 3, 1);
	move_qp(other, IBV_QPS_RESET);
	flush_receives(other, 4, 1);
	for (int i = 0; i < 12; i++)
		EXPECT_WC(ep->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	EXPECT_WC(ep->recv_cq, 4, IBV_WC_WR_FLUSH_ERR);
	EXPECT_NO_WC(ep->recv_cq);
	CHECK_OK(ibv_destroy_qp(other->qp));
	endpoint_close(ep);
}
