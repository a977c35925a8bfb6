/* What only `softhca run --efa` has: EFA's identity, its rules, and its UD. */
#include "station.h"

MODES(efa);

TEST(the_device_is_an_efa)
{
	struct ibv_context *context = open_device();
	struct efadv_device_attr efa;
	struct ibv_device_attr device;
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_device(context, &device));
	CHECK(device.vendor_id == 0x1d0f && device.vendor_part_id == 0xefa1 && device.max_qp == 256);
	CHECK(!device.max_srq && !device.max_mw && !device.max_mcast_grp && !device.atomic_cap);
	CHECK_OK(ibv_query_port(context, PORT, &port));
	CHECK(port.link_layer == IBV_LINK_LAYER_UNSPECIFIED && port.gid_tbl_len == 1);
	CHECK_EQ(port.max_msg_sz, EFA_MAX_SEND);
	CHECK_OK(efadv_query_device(context, &efa, sizeof(efa)));
	CHECK(efa.max_sq_wr == 4096 && efa.max_rq_wr == 32768 && efa.inline_buf_size == 32);
	CHECK(efa.max_sq_sge == 2 && efa.max_rq_sge == 3 && efa.max_rdma_size == 1 << 30);
	CHECK_EQ(efa.device_caps, 0xf);
	CHECK_EQ(efadv_query_device(context, &efa, 8), EINVAL);
}

TEST(without_the_flag_it_is_none, once)
{
	struct station *st = station_open(PLAN());
	struct ibv_qp_init_attr_ex attr = init_attr_of(st);
	struct efadv_device_attr efa;

	CHECK_EQ(efadv_query_device(st->context, &efa, sizeof(efa)), EOPNOTSUPP);
	CHECK_REFUSED(efadv_create_qp_ex(st->context, &attr, &(struct efadv_qp_init_attr){ 0 }, 16),
		      EOPNOTSUPP);
	CHECK_REFUSED(ibv_create_qp_ex(st->context, &attr), EOPNOTSUPP);
}

TEST(what_efa_lacks_is_refused)
{
	struct station *st = station_open(PLAN());
	struct ibv_qp_init_attr_ex attr = init_attr_of(st);
	struct efadv_qp_init_attr efa = { 0 };

	CHECK_REFUSED(ibv_create_srq(st->pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } }),
		      EOPNOTSUPP);
	CHECK_REFUSED(ibv_reg_mr(st->pd, st->buffer.data, 8, ACCESS_ALL), EOPNOTSUPP);
	CHECK_REFUSED(softhcadv_alloc_job(st->context,
					  &(struct softhcadv_job_attr){ .max_addr_entries = 1 }),
		      EOPNOTSUPP);
	attr.cap.max_send_sge = 3;
	CHECK_REFUSED(efadv_create_qp_ex(st->context, &attr, &efa, sizeof(efa)), EINVAL);
	attr = init_attr_of(st);
	attr.send_ops_flags |= IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	CHECK_REFUSED(efadv_create_qp_ex(st->context, &attr, &efa, sizeof(efa)), EOPNOTSUPP);
	attr = init_attr_of(st);
	attr.qp_type = IBV_QPT_RC;
	CHECK_REFUSED(ibv_create_qp_ex(st->context, &attr), EOPNOTSUPP);
}

TEST(qp_numbers_have_16_bits_and_differ_in_the_low_8)
{
	struct station *st = station_open(PLAN(.depth = 1));
	struct ibv_qp_init_attr_ex attr = init_attr_of(st);
	struct ibv_qp *qp = st->qp;
	bool seen[256] = { false };

	for (int i = 0; i < 256; i++) {
		qp = i ? add_qp(st) : qp;
		CHECK(qp->qp_num < 0xffff && !seen[qp->qp_num % 256] && qp->qp_type == IBV_QPT_DRIVER);
		seen[qp->qp_num % 256] = true;
	}
	CHECK_REFUSED(efadv_create_qp_ex(st->context, &attr, &(struct efadv_qp_init_attr){ 0 }, 16),
		      ENOMEM);
	CHECK_OK(ibv_destroy_qp(qp));
	add_qp(st);
}

TEST(posting_follows_libefa)
{
	struct station *st = station_open(PLAN());
	struct contact self = reach(st, contact_of(st));
	struct ibv_sge sges[2] = { buffer_sge(&st->buffer, 0, 8), buffer_sge(&st->buffer, 8, 8) };
	struct ibv_send_wr wr = { .sg_list = sges, .num_sge = 2, .opcode = IBV_WR_SEND,
				  .wr.ud = { self.ah, self.qpn, QKEY } }, *bad;
	struct ibv_qp_ex *qp;

	/* After this one, the next could take the fast path. */
	CHECK_EQ(TRY(st, &self, IBV_WR_RDMA_READ, 8, IBV_WC_SUCCESS).opcode, IBV_WC_SEND);
	qp = begin(st, 1);
	qp->wr_flags = 0;
	build(st, qp, IBV_WR_RDMA_READ, &self, 0, 8);
	CHECK_EQ(ibv_wr_complete(qp), EINVAL);
	qp = begin(st, 1);
	build(st, qp, IBV_WR_RDMA_WRITE, &self, 0, 8);
	ibv_wr_set_sge_list(qp, 2, sges);
	CHECK_EQ(ibv_wr_complete(qp), EINVAL);

	CHECK_EQ(ibv_post_send(st->qp, &wr, &bad), EINVAL);
	wr.send_flags = IBV_SEND_SIGNALED | IBV_SEND_FENCE;
	CHECK_EQ(ibv_post_send(st->qp, &wr, &bad), EINVAL);
	wr.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
	wr.opcode = IBV_WR_RDMA_WRITE;
	CHECK_EQ(ibv_post_send(st->qp, &wr, &bad), EINVAL);
	wr.opcode = IBV_WR_SEND;
	receive(st, 1, KIB, 16);
	CHECK_OK(ibv_post_send(st->qp, &wr, &bad));
	EXPECT_SUCCESS(st->send_cq, 0);
	CHECK_EQ(EXPECT_SUCCESS(st->recv_cq, 1).byte_len, 16);
	CHECK_EQ(TRY(st, &self, IBV_WR_SEND, EFA_MAX_SEND + 1, IBV_WC_LOC_LEN_ERR).vendor_err, 6);
}

/* Takes a message, and checks what its completion says of the sender. */
static void expect_sender(struct station *st, uint32_t slid)
{
	struct ibv_cq_ex *cq = start_entry(st->recv_cq);
	union ibv_gid sgid;
	int found = efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq), &sgid);

	CHECK_EQ(cq->status, IBV_WC_SUCCESS);
	CHECK_EQ(ibv_wc_read_slid(cq), slid);
	CHECK_EQ(found, slid == 0xffff ? 0 : -ENOENT);
	CHECK(found || !memcmp(&sgid, &st->remote.gid, sizeof(sgid)));
	ibv_end_poll(cq);
}

TEST(the_target_knows_its_senders_by_its_handles, each_efa_mode, efa_two_hosts)
{
	struct station *st = station_pair(PLAN());
	struct efadv_ah_attr first, second;
	struct contact wrong = st->remote;
	struct ibv_ah *twin;

	if (st->peer->is_child) {
		wrong.qkey++;
		CHECK_EQ(TRY(st, &wrong, IBV_WR_SEND, 8, IBV_WC_REM_INV_RD_REQ_ERR).vendor_err, 9);
		peer_sync(st->peer);
		TRY(st, &st->remote, IBV_WR_RDMA_READ, 8, IBV_WC_SUCCESS);
		TRY(st, &st->remote, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
		peer_sync(st->peer);
		CHECK_EQ(TRY(st, &st->remote, IBV_WR_RDMA_READ, 8, IBV_WC_REM_OP_ERR).vendor_err, 14);
		CHECK_EQ(TRY(st, &st->remote, IBV_WR_RDMA_WRITE, 8, IBV_WC_REM_OP_ERR).vendor_err, 14);
		TRY(st, &st->remote, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
		return;
	}
	twin = reach(st, st->remote).ah;
	CHECK_OK(efadv_query_ah(st->remote.ah, &first, sizeof(first)));
	CHECK_OK(efadv_query_ah(twin, &second, sizeof(second)));
	CHECK_EQ(first.ahn, second.ahn);
	CHECK_OK(ibv_destroy_ah(st->remote.ah));
	receive(st, 1, 0, 8);
	receive(st, 2, 0, 8);
	peer_sync(st->peer);
	expect_sender(st, first.ahn);
	CHECK_OK(ibv_destroy_ah(twin));
	peer_sync(st->peer);
	expect_sender(st, 0xffff);
}

TEST(ud_carries_long_datagrams_and_drops_the_unwanted, each_efa_mode, efa_two_hosts)
{
	struct peer *peer = peer_fork();
	struct station *st = station_open(PLAN());
	struct ibv_qp_init_attr_ex attr = init_attr_of(st);
	struct ibv_wc wc;

	attr.qp_type = IBV_QPT_UD;
	attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
	st->qp = start_efa_qp(MUST(ibv_create_qp_ex(st->context, &attr)), RNR_RETRY_FOR_EVER);
	CHECK_EQ(st->qp->qp_type, IBV_QPT_UD);
	meet_peer(st, peer);
	if (peer->is_child) {
		TRY(st, &st->remote, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
		peer_sync(peer);
		peer_sync(peer);
		fill_pattern(st->buffer.data, EFA_MAX_SEND, 1);
		TRY(st, &st->remote, IBV_WR_SEND, EFA_MAX_SEND, IBV_WC_SUCCESS);
		return;
	}
	peer_sync(peer);
	WAIT_UNTIL(counter("dropped") == 1);
	receive(st, 1, 0, GRH_SIZE + EFA_MAX_SEND);
	peer_sync(peer);
	wc = EXPECT_SUCCESS(st->recv_cq, 1);
	CHECK(wc.byte_len == GRH_SIZE + EFA_MAX_SEND && wc.src_qp == st->remote.qpn);
	CHECK_ONLY_PATTERN(&st->buffer, GRH_SIZE, EFA_MAX_SEND, 1);
}
