/* The Ultra Ethernet verbs: jobs, names, keys, regions and semantics. */
#include <endian.h>
#include <fcntl.h>

#include "station.h"

#define OTHER_JOB 8
#define RKEY64 0xfedcba9876543210
#define NOT_THERE IBV_WC_REM_INV_RD_REQ_ERR

MODES(each_mode);

static struct ibv_qp *try_qp(struct station *st, struct softhcadv_qp_init_attr dv)
{
	struct ibv_qp_init_attr_ex attr = init_attr_of(st);

	attr.qp_type = SOFTHCADV_QPT_RU;
	return softhcadv_create_qp(st->context, &attr, &dv);
}

#define QP_WITH(st, ...) try_qp(st, (struct softhcadv_qp_init_attr){ __VA_ARGS__ })
#define REGION(st, ...)                                                                      \
	softhcadv_reg_mr((st)->pd, &(struct softhcadv_mr_init_attr){ .addr = (st)->buffer.data, \
					.length = 4 * KIB, .access = RIGHTS, __VA_ARGS__ })

TEST(the_device_reports_its_limits_to_those_who_have_room, once)
{
	struct ibv_context *context = open_device();
	struct softhcadv_context attr = { .comp_mask = SOFTHCADV_CONTEXT_MASK_RU };

	CHECK_OK(softhcadv_query_device(context, &attr));
	CHECK(attr.comp_mask == SOFTHCADV_CONTEXT_MASK_RU && attr.ru_caps == 0xff);
	CHECK(attr.max_job_ids && attr.max_job_keys && attr.max_addr_entries);
	CHECK_OK(softhcadv_dealloc_job(MUST(softhcadv_alloc_job(
		context, &(struct softhcadv_job_attr){ .max_addr_entries = attr.max_addr_entries }))));
	attr = (struct softhcadv_context){ .comp_mask = UINT64_MAX };
	CHECK_OK(softhcadv_query_device(context, &attr));
	CHECK(attr.comp_mask == SOFTHCADV_CONTEXT_MASK_NOTIFY && !attr.ru_caps);
}

TEST(jobs_and_keys_check_their_arguments_and_their_users, once)
{
	static const struct softhcadv_job_attr bad[] = {
		{ .id = 1 },
		{ .id = 1 << 24, .max_addr_entries = 1 },
		{ .max_addr_entries = (1 << 20) + 1 },
		{ .max_addr_entries = 1, .flags = 1 },
		{ .max_addr_entries = 1, .port_num = 2 },
		{ .max_addr_entries = 1, .sgid_index = 63 },
		{ .max_addr_entries = 1, .comp_mask = 1 << 5 },
	};
	struct station *st = station_open(PLAN());
	struct softhcadv_ah_attr path = path_to(contact_of(st)), found;
	struct softhcadv_job_attr attr;

	FOR_EACH(one, bad)
		CHECK_REFUSED(softhcadv_alloc_job(st->context, one), EINVAL);
	CHECK_OK(softhcadv_query_job(st->job, &attr));
	CHECK(attr.id == JOB && attr.max_addr_entries == 8 && attr.port_num == PORT);
	CHECK_EQ(softhcadv_query_addr(st->job, 7, &found), ENOENT);
	CHECK_OK(softhcadv_insert_addr(st->job, &path, 7));
	CHECK_OK(softhcadv_query_addr(st->job, 7, &found));
	CHECK(found.remote_qpn == st->qp->qp_num && found.ah_attr.is_global);
	CHECK_EQ(softhcadv_insert_addr(st->job, &path, 8), EINVAL);
	CHECK_EQ(softhcadv_remove_addr(st->job, UINT32_MAX), EINVAL);
	path.remote_qpn = 1 << 24;
	CHECK_EQ(softhcadv_insert_addr(st->job, &path, 0), EINVAL);
	CHECK_REFUSED(softhcadv_create_ah(st->pd, &path), EINVAL);

	CHECK_EQ(softhcadv_dealloc_job(st->job), EBUSY);
	CHECK_EQ(softhcadv_destroy_jkey(st->key), EBUSY);
	CHECK_OK(ibv_destroy_qp(st->qp));
	buffer_destroy(&st->buffer);
	CHECK_EQ(ibv_dealloc_pd(st->pd), EBUSY);
	CHECK_OK(softhcadv_destroy_jkey(st->key));
	CHECK_OK(softhcadv_dealloc_job(st->job));
	CHECK_OK(ibv_dealloc_pd(st->pd));
}

static struct ibv_wc send_by_index(struct station *st, uint32_t index)
{
	struct ibv_qp_ex *qp = begin(st, 1);

	ibv_wr_send(qp);
	ibv_wr_set_inline_data(qp, "hello", 6);
	softhcadv_wr_set_ru_addr(qp, NULL, index);
	CHECK_OK(ibv_wr_complete(qp));
	return WAIT_WC(st->send_cq);
}

TEST(an_importer_shares_the_table)
{
	struct station *st = station_open(PLAN());
	struct softhcadv_ah_attr path = path_to(contact_of(st));
	struct peer *peer;
	int fd;

	CHECK_OK(softhcadv_export_job(st->job, &fd));
	CHECK_EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
	peer = peer_fork();
	if (peer->is_child) {
		receive(st, 1, 0, 8);
		peer_sync(peer);
		CHECK_OK(softhcadv_insert_addr(st->job, &path, 3));
		peer_sync(peer);
		EXPECT_SUCCESS(st->recv_cq, 1);
		CHECK_OK(strcmp((char *)st->buffer.data, "hello"));
		CHECK_OK(softhcadv_remove_addr(st->job, 3));
		peer_sync(peer);
		return;
	}
	st = station_open(PLAN(.job = OTHER_JOB));
	st->key = MUST(softhcadv_create_jkey(st->pd, MUST(softhcadv_import_job(st->context, fd))));
	CHECK_OK(close(fd));
	st->qp = add_qp(st);
	CHECK_EQ(send_by_index(st, 3).status, IBV_WC_LOC_QP_OP_ERR);
	CHECK_EQ(send_by_index(st, 8).status, IBV_WC_LOC_QP_OP_ERR);
	peer_sync(peer);
	peer_sync(peer);
	CHECK_EQ(send_by_index(st, 3).status, IBV_WC_SUCCESS);
	peer_sync(peer);
	CHECK_EQ(send_by_index(st, 3).status, IBV_WC_LOC_QP_OP_ERR);
}

TEST(import_takes_only_a_job_whose_context_is_open, once)
{
	struct ibv_context *owner = open_device(), *context = open_device();
	struct softhcadv_job *job = add_job(owner, JOB), *imported;
	struct softhcadv_job_attr attr;
	int fd;

	CHECK_REFUSED(softhcadv_import_job(context, -1), EBADF);
	CHECK_REFUSED(softhcadv_import_job(context, open("/proc/self/exe", O_RDONLY)), EINVAL);
	CHECK_REFUSED(softhcadv_import_job(context, context->async_fd), EINVAL);
	CHECK_OK(softhcadv_export_job(job, &fd));
	CHECK_OK(softhcadv_dealloc_job(job));
	imported = MUST(softhcadv_import_job(context, fd));
	CHECK_OK(ibv_close_device(owner));
	CHECK_REFUSED(softhcadv_import_job(context, fd), EIO);
	CHECK_OK(softhcadv_query_job(imported, &attr));
	CHECK_EQ(attr.id, JOB);
}

TEST(a_qp_is_born_in_rts_with_a_free_number, once)
{
	struct station *st = station_open(PLAN(.qpn = 0x123456)), *other = station_open(PLAN());
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .path_mtu = IBV_MTU_256 };
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND }, *bad;
	const uint32_t absolute = SOFTHCADV_QPN_ABSOLUTE | 5;

	CHECK(st->qp->qp_num == 0x123456 && st->qp->qp_type == IBV_QPT_DRIVER);
	CHECK(st->qp->state == IBV_QPS_RTS && qp_state(st->qp) == IBV_QPS_RTS);
	CHECK_EQ(ibv_post_send(st->qp, &wr, &bad), EINVAL);
	CHECK_EQ(ibv_modify_qp(st->qp, &attr, IBV_QP_STATE), EINVAL);
	CHECK_EQ(ibv_modify_qp(st->qp, &attr, IBV_QP_QKEY), EINVAL);
	CHECK_OK(ibv_modify_qp(st->qp, &attr, IBV_QP_PATH_MTU));
	CHECK_REFUSED(QP_WITH(st, .job_key = st->key, .qp_attr = &attr, .qp_attr_mask = IBV_QP_QKEY),
		      EINVAL);
	CHECK_REFUSED(QP_WITH(st, .source_qpn = 5), EINVAL);
	CHECK_REFUSED(QP_WITH(st, .job_key = other->key), EINVAL);
	CHECK_REFUSED(QP_WITH(st, .job_key = st->key, .source_qpn = 1 << 24), EINVAL);
	CHECK_REFUSED(QP_WITH(other, .job_key = other->key, .source_qpn = 0x123456), EEXIST);
	CHECK_REFUSED(QP_WITH(st, .job_key = st->key, .source_qpn = other->qp->qp_num), EEXIST);
	CHECK_EQ(MUST(QP_WITH(st, .source_qpn = absolute))->qp_num, absolute);
	CHECK_REFUSED(QP_WITH(st, .job_key = st->key, .source_qpn = absolute), EEXIST);
	/* The device passes over a number that has been chosen. */
	other->plan.qpn = (add_qp(other)->qp_num & ~0xffff) | ((other->qp->qp_num + 3) & 0xffff);
	add_qp(other);
	CHECK_NE(MUST(QP_WITH(other, .job_key = other->key))->qp_num, other->plan.qpn);
	CHECK_OK(ibv_destroy_qp(st->qp));
	add_qp(st);
}

TEST(a_name_can_pass_to_another_qp, each_mode, two_hosts)
{
	struct peer *peer = peer_fork();
	struct station *st = station_open(PLAN(.qpn = peer->is_child ? 1 : 2));

	meet_peer(st, peer);
	for (int round = 0; round < 3; round++) {
		receive(st, round, 0, 8);
		peer_sync(peer);
		TRY(st, &st->remote, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
		CHECK_EQ(EXPECT_SUCCESS(st->recv_cq, round).src_qp, st->remote.qpn);
		peer_sync(peer);
		if (!peer->is_child) {
			CHECK_OK(ibv_destroy_qp(st->qp));
			st->qp = add_qp(st);
		}
	}
}

static struct ibv_wc try_in_job(struct station *st, const struct contact *to,
				enum ibv_wr_opcode opcode, uint32_t jkey)
{
	struct ibv_qp_ex *qp = begin(st, 1);

	build(st, qp, opcode, to, 0, 8);
	softhcadv_wr_set_job_key(qp, jkey);
	CHECK_OK(ibv_wr_complete(qp));
	return WAIT_WC(st->send_cq);
}

TEST(a_job_reaches_only_its_own_qps_and_memory, each_mode, two_hosts)
{
	struct peer *peer = peer_fork();
	struct station *st = station_open(PLAN(.job = peer->is_child ? OTHER_JOB : JOB));
	struct softhcadv_job_key *member;
	struct contact server, closed;

	meet_peer(st, peer);
	if (!peer->is_child) {
		struct ibv_qp *absolute = MUST(QP_WITH(st, .source_qpn = SOFTHCADV_QPN_ABSOLUTE));

		receive(st, 1, 0, 8);
		receive_on(st, absolute, 2, KIB, 8);
		peer_swap(peer, MUST(REGION(st, .job_key = st->key))->rkey);
		CHECK_EQ(start_entry(st->recv_cq)->wr_id, 2);
		CHECK_EQ(softhcadv_wc_read_job_id((struct ibv_cq_ex *)st->recv_cq), OTHER_JOB);
		ibv_end_poll((struct ibv_cq_ex *)st->recv_cq);
		CHECK_BLANK(st->buffer.data, KIB);
		peer_sync(peer);
		EXPECT_SUCCESS(st->recv_cq, 1);
		return;
	}
	closed = server = through(st, st->remote, SOFTHCADV_QPN_ABSOLUTE);
	closed.rkey = peer_swap(peer, 0);
	fill_pattern(st->buffer.data, KIB, 1);
	TRY(st, &st->remote, IBV_WR_SEND, 8, NOT_THERE);
	TRY(st, &st->remote, IBV_WR_RDMA_WRITE, 8, NOT_THERE);
	TRY(st, &st->remote, IBV_WR_RDMA_READ, 8, NOT_THERE);
	TRY(st, &closed, IBV_WR_RDMA_WRITE, 8, IBV_WC_REM_ACCESS_ERR);
	TRY(st, &closed, IBV_WR_RDMA_READ, 8, IBV_WC_REM_ACCESS_ERR);
	TRY(st, &server, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	peer_sync(peer);

	member = MUST(softhcadv_create_jkey(st->pd, add_job(st->context, JOB)));
	for (int twice = 0; twice < 2; twice++) {
		CHECK_OK(try_in_job(st, &closed, IBV_WR_RDMA_READ, member->jkey).status);
		TRY(st, &closed, IBV_WR_RDMA_READ, 8, IBV_WC_REM_ACCESS_ERR);
	}
	CHECK_OK(try_in_job(st, &st->remote, IBV_WR_SEND, member->jkey).status);
	CHECK_EQ(try_in_job(st, &st->remote, IBV_WR_SEND, member->jkey + 1).status,
		 IBV_WC_LOC_PROT_ERR);
}

TEST(two_jobs_may_use_one_number)
{
	struct station *jobs[2] = { station_open(PLAN(.qpn = 9)),
				    station_open(PLAN(.qpn = 9, .job = OTHER_JOB)) };

	for (int i = 0; i < 2; i++)
		receive(jobs[i], i, 0, 8);
	for (int i = 0; i < 2; i++) {
		struct contact self = reach(jobs[i], contact_of(jobs[i]));

		TRY(jobs[i], &self, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
		EXPECT_SUCCESS(jobs[i]->recv_cq, i);
	}
}

static void write_over_a_connection(bool by_window)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	struct softhcadv_mr_init_attr attr = {
		.addr = ep->buffer.data, .length = 8, .access = RIGHTS | IBV_ACCESS_MW_BIND,
		.job_key = MUST(softhcadv_create_jkey(ep->pd, add_job(ep->context, 0)))
	};
	struct ibv_mw *window = MUST(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1));
	struct ibv_mr *region = MUST(softhcadv_reg_mr(ep->pd, &attr));
	struct ibv_mw_bind bind = { 1, IBV_SEND_SIGNALED,
				    { region, (uintptr_t)attr.addr, 8, IBV_ACCESS_REMOTE_WRITE } };

	CHECK_OK(ibv_bind_mw(ep->qp, window, &bind));
	EXPECT_SUCCESS(ep->send_cq, 1);
	ep->remote.rkey = peer_swap(ep->peer, by_window ? window->rkey : region->rkey);
	if (ep->initiator) {
		post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 8);
		EXPECT_WC(ep->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
	}
}

TEST(a_connected_qp_is_of_no_job, once)
{
	write_over_a_connection(false);
}

TEST(a_window_keeps_the_job_of_its_region, once)
{
	write_over_a_connection(true);
}

static void finish_wide(struct station *st, struct ibv_qp_ex *qp, enum ibv_wc_status status)
{
	ibv_wr_set_sge(qp, st->buffer.mr->lkey, (uintptr_t)st->buffer.data, 8);
	set_peer(qp, &st->remote);
	CHECK_OK(ibv_wr_complete(qp));
	EXPECT_WC(st->send_cq, qp->wr_id, status);
}

static void expect_wide(struct station *st, uint64_t wr_id, enum ibv_wc_opcode opcode, uint64_t imm)
{
	struct ibv_cq_ex *cq = start_entry(st->recv_cq);

	CHECK(cq->status == IBV_WC_SUCCESS && cq->wr_id == wr_id);
	CHECK_EQ(ibv_wc_read_opcode(cq), opcode);
	CHECK_EQ(ibv_wc_read_wc_flags(cq), IBV_WC_WITH_IMM);
	CHECK_EQ(be64toh(softhcadv_wc_read_imm64_data(cq)), imm);
	CHECK_EQ(softhcadv_wc_read_job_id(cq), JOB);
	CHECK_EQ(softhcadv_wc_read_src_id(cq), 0xabcdef01);
	ibv_end_poll(cq);
}

static void wide_keys_and_immediates(struct softhcadv_qp_semantics *semantics, uint64_t write_id)
{
	struct station *st = station_pair(PLAN(.src_id = 0xabcdef01, .semantics = semantics));
	struct ibv_mr *region = MUST(REGION(st, .rkey = RKEY64));
	uint64_t lkey, rkey, addr = st->remote.addr;
	struct ibv_qp_ex *qp;

	CHECK_OK(softhcadv_query_mr_keys(region, &lkey, &rkey));
	CHECK(lkey == region->lkey && rkey == RKEY64 && region->addr == st->buffer.data);
	fill_pattern(st->buffer.data, 8, st->peer->is_child);
	for (int id = 1; id <= 3; id++)
		receive(st, id, 2 * KIB, 8);
	peer_sync(st->peer);
	if (!st->peer->is_child) {
		expect_wide(st, 1, IBV_WC_RECV, 0x0102030405060708);
		expect_wide(st, 2, IBV_WC_RECV, 0x11223344);
		expect_wide(st, write_id, IBV_WC_RECV_RDMA_WITH_IMM, 0x8877665544332211);
		CHECK_PATTERN(st->buffer.data + 8, 8, 1);
		CHECK_PATTERN(st->buffer.data + 16, 8, 0);
		CHECK_OK(ibv_dereg_mr(region));
		peer_sync(st->peer);
		return;
	}
	softhcadv_wr_send_imm64(qp = begin(st, 1), htobe64(0x0102030405060708));
	finish_wide(st, qp, IBV_WC_SUCCESS);
	ibv_wr_send_imm(qp = begin(st, 2), htobe32(0x11223344));
	finish_wide(st, qp, IBV_WC_SUCCESS);
	softhcadv_wr_rdma_write64(qp = begin(st, 3), RKEY64, addr + 8);
	finish_wide(st, qp, IBV_WC_SUCCESS);
	softhcadv_wr_rdma_read64(qp = begin(st, 4), 1ull << 32 | st->remote.rkey, addr);
	finish_wide(st, qp, IBV_WC_REM_ACCESS_ERR);
	softhcadv_wr_rdma_read64(qp = begin(st, 5), st->remote.rkey, addr);
	finish_wide(st, qp, IBV_WC_SUCCESS);
	softhcadv_wr_rdma_write64_imm64(qp = begin(st, 6), RKEY64, addr + 16, htobe64(0x8877665544332211));
	finish_wide(st, qp, IBV_WC_SUCCESS);
	peer_sync(st->peer);
	softhcadv_wr_rdma_read64(qp = begin(st, 7), RKEY64, addr);
	finish_wide(st, qp, IBV_WC_REM_ACCESS_ERR);
}

TEST(keys_and_immediates_have_64_bits, each_mode, two_hosts)
{
	wide_keys_and_immediates(NULL, 3);
}

TEST(a_write_with_immediate_can_spare_the_receives)
{
	wide_keys_and_immediates(&(struct softhcadv_qp_semantics){ SOFTHCADV_QP_SEMANTICS_MASK_USAGE }, 0);
}

TEST(a_derived_region_stays_inside_its_parent)
{
	struct station *st = station_open(PLAN()), *other = station_open(PLAN());
	struct softhcadv_job_key *stranger =
		MUST(softhcadv_create_jkey(st->pd, add_job(st->context, OTHER_JOB)));
	struct ibv_mr *parent = MUST(REGION(st, .job_key = st->key, .rkey = 5)), *child;
	struct ibv_mr *readable = MUST(REGION(st, .access = IBV_ACCESS_REMOTE_READ));
	struct contact self = reach(st, contact_of(st));

	CHECK_REFUSED(REGION(st, .rkey = 5), EEXIST);
	CHECK_REFUSED(REGION(st, .rkey = readable->rkey), EEXIST);
	CHECK_REFUSED(REGION(st, .comp_mask = SOFTHCADV_REG_MR_MASK_RKEY), EINVAL);
	CHECK_REFUSED(REGION(st, .job_key = other->key), EINVAL);
	CHECK_REFUSED(REGION(st, .parent = parent, .length = 4 * KIB + 1), EINVAL);
	CHECK_REFUSED(REGION(st, .parent = parent, .job_key = stranger), EINVAL);
	CHECK_REFUSED(REGION(st, .parent = readable), EINVAL);
	CHECK_REFUSED(REGION(other, .parent = parent, .addr = parent->addr), EINVAL);
	MUST(REGION(other, .rkey = 5));
	child = MUST(REGION(st, .parent = parent, .length = 100, .access = IBV_ACCESS_REMOTE_READ));
	CHECK_EQ(ibv_dereg_mr(parent), EBUSY);
	CHECK_NE(ibv_rereg_mr(child, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, RIGHTS), 0);
	CHECK_EQ(errno, EINVAL);

	self.rkey = child->rkey;
	TRY(st, &self, IBV_WR_RDMA_READ, 100, IBV_WC_SUCCESS);
	TRY(st, &self, IBV_WR_RDMA_READ, 101, IBV_WC_REM_ACCESS_ERR);
	TRY(st, &self, IBV_WR_RDMA_WRITE, 8, IBV_WC_REM_ACCESS_ERR);
	self = through(st, self, MUST(QP_WITH(st, .source_qpn = SOFTHCADV_QPN_ABSOLUTE))->qp_num);
	CHECK_EQ(try_in_job(st, &self, IBV_WR_RDMA_READ, stranger->jkey).status, IBV_WC_REM_ACCESS_ERR);
	self.rkey = 5;
	TRY(st, &self, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
	CHECK_OK(ibv_dereg_mr(child));
	CHECK_OK(ibv_dereg_mr(parent));
}

TEST(an_attached_region_is_reached_only_through_its_qp)
{
	struct station *st = station_pair(PLAN());
	struct ibv_qp *second = add_qp(st), *jobless;
	struct contact chosen = through(st, st->remote, peer_swap(st->peer, second->qp_num));
	struct ibv_mr *region = st->buffer.mr;

	if (st->peer->is_child) {
		TRY(st, &st->remote, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
		peer_sync(st->peer);
		/* Attaching and detaching never fails a request through the region's own QP. */
		while (!is_readable(st->peer->socket, 0))
			TRY(st, &chosen, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
		peer_sync(st->peer);
		TRY(st, &st->remote, IBV_WR_RDMA_WRITE, 8, IBV_WC_REM_ACCESS_ERR);
		TRY(st, &chosen, IBV_WR_RDMA_READ, 8, IBV_WC_SUCCESS);
		peer_sync(st->peer);
		peer_sync(st->peer);
		TRY(st, &st->remote, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
		return;
	}
	jobless = MUST(QP_WITH(st, .source_qpn = SOFTHCADV_QPN_ABSOLUTE));
	CHECK_EQ(softhcadv_attach_mr(jobless, MUST(REGION(st, .job_key = st->key))), EINVAL);
	CHECK_EQ(softhcadv_attach_mr(second, station_open(PLAN())->buffer.mr), EINVAL);
	peer_sync(st->peer);
	for (int i = 0; i < 200; i++) {
		CHECK_OK(softhcadv_attach_mr(second, region));
		CHECK_OK(softhcadv_detach_mr(second, region));
	}
	CHECK_OK(softhcadv_attach_mr(second, region));
	CHECK_EQ(softhcadv_attach_mr(st->qp, region), EBUSY);
	CHECK_EQ(softhcadv_detach_mr(st->qp, region), EINVAL);
	CHECK_EQ(ibv_dereg_mr(region), EBUSY);
	peer_sync(st->peer);
	peer_sync(st->peer);
	CHECK_OK(ibv_destroy_qp(second));
	peer_sync(st->peer);
}

TEST(access_flags_limit_a_qp)
{
	struct station *st = station_open(PLAN());
	struct ibv_qp_attr attr = { .qp_access_flags = IBV_ACCESS_REMOTE_READ };
	struct ibv_qp *qp = MUST(
		QP_WITH(st, .job_key = st->key, .qp_attr = &attr, .qp_attr_mask = IBV_QP_ACCESS_FLAGS));
	struct contact to = through(st, contact_of(st), qp->qp_num);

	TRY(st, &to, IBV_WR_RDMA_READ, 8, IBV_WC_SUCCESS);
	TRY(st, &to, IBV_WR_RDMA_WRITE, 8, IBV_WC_REM_INV_REQ_ERR);
	attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_ACCESS_FLAGS));
	TRY(st, &to, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
}

TEST(a_qp_may_ask_for_less_and_never_for_more, once)
{
	struct station *st = station_open(PLAN());
	struct softhcadv_qp_semantics offered, asked;
	struct contact self = reach(st, contact_of(st));
	struct ibv_qp_ex *qp;

	CHECK_OK(softhcadv_query_qp_semantics(st->context, SOFTHCADV_QPT_RU, PORT, 0, &offered,
					      sizeof(offered)));
	CHECK(offered.msg_order == 0x1fff0 && offered.imm_data_size == 64 && offered.max_pdu == 4096);
	MUST(QP_WITH(st, .job_key = st->key, .semantics = &offered));
#define REFUSES(change) \
	asked = offered; \
	asked.change;    \
	CHECK_REFUSED(QP_WITH(st, .job_key = st->key, .semantics = &asked), EINVAL)
	REFUSES(msg_order |= SOFTHCADV_QP_ORDER_ATOMIC_RAR);
	REFUSES(max_rdma_raw_size++);
	REFUSES(max_rdma_war_size = 0);
	REFUSES(max_pdu++);
	REFUSES(imm_data_size = 128);
	REFUSES(usage_flags = 2);
	REFUSES(comp_mask = 1 << 7);
	REFUSES(comp_mask = 0; asked.imm_data_size = 99);
	asked = (struct softhcadv_qp_semantics){ offered.comp_mask, .imm_data_size = 32 };
	st->qp = MUST(QP_WITH(st, .job_key = st->key, .semantics = &asked));
	softhcadv_wr_send_imm64(qp = begin(st, 1), 1);
	set_peer(qp, &self);
	CHECK_EQ(ibv_wr_complete(qp), EINVAL);
}

/* Posts a WRITE and a READ of the same bytes together, and counts the READs that came first. */
static int count_disorder(struct softhcadv_qp_semantics *semantics, unsigned int flags)
{
	struct station *st;
	int wrong = 0;

	CHECK_OK(setenv("SOFTHCA_FAULT", "relaxed", 1));
	st = station_pair(PLAN(.semantics = semantics));
	for (int round = 1; round <= 50 && st->peer->is_child; round++) {
		struct ibv_qp_ex *qp = begin(st, 1);

		memset(st->buffer.data, round, 8 * KIB);
		build(st, qp, IBV_WR_RDMA_WRITE, &st->remote, 0, 8 * KIB);
		qp->wr_flags |= flags;
		build(st, qp, IBV_WR_RDMA_READ, &st->remote, 0, 8 * KIB);
		ibv_wr_set_sge(qp, st->buffer.mr->lkey, (uintptr_t)st->buffer.data + 8 * KIB, 8 * KIB);
		CHECK_OK(ibv_wr_complete(qp));
		EXPECT_SUCCESS(st->send_cq, 1);
		EXPECT_SUCCESS(st->send_cq, 1);
		wrong += !!memcmp(st->buffer.data, st->buffer.data + 8 * KIB, 8 * KIB);
	}
	return st->peer->is_child ? wrong : -1;
}

TEST(without_a_promise_a_read_passes_a_write)
{
	CHECK_NE(count_disorder(NULL, 0), 0);
}

TEST(a_promise_keeps_it_behind)
{
	struct softhcadv_qp_semantics ordered = { SOFTHCADV_QP_SEMANTICS_MASK_MSG_ORDER,
						  SOFTHCADV_QP_ORDER_RDMA_RAW };

	CHECK_LE(count_disorder(&ordered, 0), 0);
}

TEST(so_does_a_fence)
{
	CHECK_LE(count_disorder(NULL, IBV_SEND_FENCE), 0);
}

TEST(a_reset_forgets_completions_that_used_no_receive, once)
{
	struct station *st = station_open(
		PLAN(.semantics = &(struct softhcadv_qp_semantics){ SOFTHCADV_QP_SEMANTICS_MASK_USAGE }));
	struct contact self = reach(st, contact_of(st));

	TRY(st, &self, IBV_WR_RDMA_WRITE_WITH_IMM, 8, IBV_WC_SUCCESS);
	CHECK_OK(ibv_modify_qp(st->qp, &(struct ibv_qp_attr){ IBV_QPS_RESET }, IBV_QP_STATE));
	CHECK_OK(ibv_modify_qp(st->qp, &(struct ibv_qp_attr){ IBV_QPS_RTS }, IBV_QP_STATE));
	receive(st, 1, 0, 8);
	TRY(st, &self, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	EXPECT_SUCCESS(st->recv_cq, 1);
}

TEST(unsignalled_requests_free_their_places_though_overtaken)
{
	struct station *st = station_open(PLAN(.depth = 4));
	struct contact self = reach(st, contact_of(st));

	for (int round = 0; round < 3; round++) {
		struct ibv_qp_ex *qp = begin(st, 0);

		qp->wr_flags = 0;
		for (int i = 0; i < 3; i++)
			build(st, qp, IBV_WR_SEND, &self, 0, 8);
		CHECK_OK(ibv_wr_complete(qp));
		TRY(st, &self, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
		for (int i = 0; i < 3; i++) {
			receive(st, i, KIB, 8);
			EXPECT_SUCCESS(st->recv_cq, i);
		}
		EXPECT_NO_WC(st->send_cq);
	}
}

TEST(a_long_backlog_holds_up_no_other_peer, mapped, copied)
{
	struct station *st = station_open(PLAN(.size = 8 * MIB));
	struct contact busy = reach(st, contact_of(st)), other = through(st, busy, add_qp(st)->qp_num);
	struct ibv_qp_ex *qp = begin(st, 0);
	int ahead = 0;

	for (int i = 0; i < 20; i++)
		build(st, qp, IBV_WR_RDMA_READ, &busy, 0, 8 * MIB);
	qp->wr_id = 1;
	build(st, qp, IBV_WR_RDMA_READ, &other, 0, 8 * MIB);
	CHECK_OK(ibv_wr_complete(qp));
	while (!WAIT_WC(st->send_cq).wr_id)
		ahead++;
	CHECK_LE(ahead, 3);
}
