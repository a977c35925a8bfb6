/* Programs that work here and would break on hardware. The harness reads what --check says. */
#include <pthread.h>

#include "twins.h"

MODES(elsewhere);

static void write_once(struct endpoint *ep)
{
	if (ep->initiator) {
		for (int i = 0; i < 2; i++) {
			post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 8);
			EXPECT_SUCCESS(ep->send_cq, 1);
		}
	}
}

TEST(no_grh)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.no_grh = BUG));

	ep->remote = endpoint_address(ep);
	bring_up(ep);
	bring_up(ep);
	endpoint_close(ep);
}

TEST(psn_mismatch)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(OPTIONS());

	exchange_addresses(ep, peer);
	ep->remote.psn -= BUG;
	bring_up(ep);
	peer_sync(peer);
	write_once(ep);
}

TEST(mtu_mismatch)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep =
		endpoint_open(OPTIONS(.mtu = BUG && peer->is_child ? IBV_MTU_4096 : IBV_MTU_1024));

	endpoint_connect(ep, peer);
	write_once(ep);
}

TEST(too_many_reads)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_qp_attr attr;
	int mask, reads = 2 + BUG;

	exchange_addresses(ep, peer);
	move_qp(ep, IBV_QPS_INIT);
	mask = qp_attr_for(ep, IBV_QPS_RTR, &attr);
	attr.max_dest_rd_atomic = 2;
	CHECK_OK(ibv_modify_qp(ep->qp, &attr, mask));
	move_qp(ep, IBV_QPS_RTS);
	peer_sync(peer);
	for (int round = 0; ep->initiator && round < 2; round++) {
		for (int i = 0; i < reads; i++)
			post_op(ep, IBV_WR_RDMA_READ, i, 0, 8);
		for (int i = 0; i < reads; i++)
			EXPECT_SUCCESS(ep->send_cq, i);
	}
}

TEST(queue_deeper_than_its_cq)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.depth = 16));

	ep->send_cq = create_cq(ep, 16 - BUG);
	for (int i = 0; i < 2; i++) {
		ep->qp = create_qp(ep);
		move_qp(ep, IBV_QPS_INIT);
	}
}

TEST(queues_share_a_small_cq)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.depth = 16));

	ep->send_cq = ep->recv_cq = create_cq(ep, BUG ? 16 : 32);
	ep->qp = create_qp(ep);
	ep->remote = endpoint_address(ep);
	ep->initiator = true;
	bring_up(ep);
	post_recv(ep, 2, 0, 8);
	write_once(ep);
}

static void reuse_buffer(unsigned int flags)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 64);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);

	wr.send_flags = flags;
	for (int i = 0; ep->initiator && i < 2; i++) {
		CHECK_OK(post_wr(ep->qp, &wr));
		ep->buffer.data[63] += BUG;
		post_op(ep, IBV_WR_RDMA_WRITE, 2, 64, 8);
		if (flags)
			EXPECT_SUCCESS(ep->send_cq, 1);
		EXPECT_SUCCESS(ep->send_cq, 2);
		ep->buffer.data[0]++;
	}
}

TEST(buffer_changed)
{
	reuse_buffer(IBV_SEND_SIGNALED);
}

TEST(unsignalled_buffer_changed)
{
	extended_api = true;
	reuse_buffer(0);
}

/* Inline data is copied at once, and a READ may fill the buffer of the WRITE before it. */
TEST(buffer_changed_rightly)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 64);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);

	if (!ep->initiator)
		return;
	wr.send_flags |= BUG ? 0 : IBV_SEND_INLINE;
	CHECK_OK(post_wr(ep->qp, &wr));
	fill_pattern(ep->buffer.data, 64, 1);
	EXPECT_SUCCESS(ep->send_cq, 1);
	post_op(ep, IBV_WR_RDMA_WRITE, 2, 0, 64);
	wr = make_wr(ep, IBV_WR_RDMA_READ, 3, &sge, 64);
	CHECK_OK(post_wr(ep->qp, &wr));
	EXPECT_SUCCESS(ep->send_cq, 2);
	EXPECT_SUCCESS(ep->send_cq, 3);
	CHECK_BLANK(ep->buffer.data, 64);
}

/* The answer proves that the message has arrived. It also lands in another send's buffer. */
TEST(buffer_changed_before_the_answer)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	post_recv(ep, 1, 64, 64);
	peer_sync(ep->peer);
	if (!ep->initiator) {
		EXPECT_SUCCESS(ep->recv_cq, 1);
		fill_pattern(ep->buffer.data, 64, 1);
		post_op(ep, IBV_WR_SEND, 2, 0, 64);
		return;
	}
	post_op(ep, IBV_WR_RDMA_WRITE, 2, 64, 64);
	post_op(ep, IBV_WR_SEND, 3, 0, 64);
	ep->buffer.data[0] += BUG;
	EXPECT_SUCCESS(ep->recv_cq, 1);
	ep->buffer.data[1]++;
	EXPECT_SUCCESS(ep->send_cq, 2);
	EXPECT_SUCCESS(ep->send_cq, 3);
}

TEST(deregistered_under_a_send)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	if (!ep->initiator)
		return;
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 8);
	if (!BUG)
		EXPECT_SUCCESS(ep->send_cq, 1);
	CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
}

TEST(deregistered_under_a_receive)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	move_qp(ep, IBV_QPS_INIT);
	post_recv(ep, 1, 0, 8);
	if (!BUG)
		move_qp(ep, IBV_QPS_ERR);
	CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
}

/* Lets the buggy program end once it has been told, which the harness has it log to a file. */
static void *acknowledge_late(void *cq)
{
	FILE *log = MUST(fopen(getenv("SOFTHCA_LOG_FILE"), "r"));

	WAIT_UNTIL((clearerr(log), fgetc(log) != EOF));
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

TEST(unacknowledged_event)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.channel = true));
	struct ibv_cq *cq;
	pthread_t thread;
	void *context;

	ep->remote = endpoint_address(ep);
	bring_up(ep);
	CHECK_OK(ibv_req_notify_cq(ep->send_cq, 0));
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 8);
	CHECK_OK(ibv_get_cq_event(ep->channel, &cq, &context));
	EXPECT_SUCCESS(cq, 1);
	if (BUG)
		CHECK_OK(pthread_create(&thread, NULL, acknowledge_late, cq));
	else
		ibv_ack_cq_events(cq, 1);
	endpoint_close(ep);
}

TEST(leaked_objects)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	if (BUG)
		CHECK_OK(ibv_close_device(ep->context));
	else
		endpoint_close(ep);
}

/* The next completion is a flush. Fields that ibv_poll_cq(3) does not promise mislead the twin. */
static void expect_flush(struct endpoint *ep, struct ibv_cq *cq, enum ibv_wc_opcode opcode)
{
	struct ibv_cq_ex *ex = (struct ibv_cq_ex *)cq;
	struct ibv_wc wc;

	if (extended_api) {
		CHECK_OK(ibv_start_poll(ex, &(struct ibv_poll_cq_attr){}));
		wc = (struct ibv_wc){ ex->wr_id, ex->status, ibv_wc_read_opcode(ex),
				      .byte_len = ibv_wc_read_byte_len(ex),
				      .imm_data = ibv_wc_read_imm_data(ex),
				      .qp_num = ibv_wc_read_qp_num(ex),
				      .src_qp = ibv_wc_read_src_qp(ex),
				      .wc_flags = ibv_wc_read_wc_flags(ex),
				      .slid = ibv_wc_read_slid(ex), .sl = ibv_wc_read_sl(ex),
				      .dlid_path_bits = ibv_wc_read_dlid_path_bits(ex) };
		ibv_end_poll(ex);
	} else {
		wc = WAIT_WC(cq);
		CHECK_EQ(!wc.pkey_index, BUG);
	}
	CHECK(wc.wr_id == 7 && wc.status == IBV_WC_WR_FLUSH_ERR && wc.qp_num == ep->qp->qp_num);
	CHECK_EQ((wc.opcode & IBV_WC_RECV) == opcode, BUG);
	CHECK_EQ(!wc.byte_len + !wc.imm_data + !wc.src_qp + !wc.wc_flags + !wc.slid + !wc.sl +
		 !wc.dlid_path_bits, 7 * BUG);
}

TEST_EACH_API(failed_completion_is_trusted)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	post_recv(ep, 7, 0, 8);
	move_qp(ep, IBV_QPS_ERR);
	post_op(ep, IBV_WR_SEND, 7, 0, 0);
	expect_flush(ep, ep->recv_cq, IBV_WC_RECV);
	expect_flush(ep, ep->send_cq, IBV_WC_SEND);
}
