/* What SRD and RU have in common. Each case runs on both. */
#include "station.h"
#include "support/usage.h"

MODES(each_mode, each_efa_mode);

static size_t longest_send(void)
{
	return on_efa() ? EFA_MAX_SEND : 3 * MIB + 1;
}

/* vendor_err is EFA's on SRD, and 0 on RU. */
#define FAILS(st, to, opcode, length, status, efa_error) \
	CHECK_EQ(TRY(st, to, opcode, length, status).vendor_err, on_efa() ? efa_error : 0)

static void carry(struct station *st, enum ibv_wr_opcode opcode, size_t length, uint64_t id)
{
	bool is_read = opcode == IBV_WR_RDMA_READ, posts = st->peer->is_child;
	bool is_message = !is_read && opcode != IBV_WR_RDMA_WRITE;
	bool has_immediate = is_message && opcode != IBV_WR_SEND;
	struct ibv_wc wc;

	note("opcode %d with %zu bytes", opcode, length);
	memset(st->buffer.data, BLANK, st->buffer.size);
	if (posts != is_read)
		fill_pattern(st->buffer.data + 3, length, id);
	if (!posts && is_message)
		receive(st, id, 3, length);
	peer_sync(st->peer);
	if (posts) {
		post_to(st, &st->remote, opcode, id, 3, length);
		CHECK_EQ(EXPECT_SUCCESS(st->send_cq, id).qp_num, st->qp->qp_num);
	} else if (is_message) {
		wc = EXPECT_SUCCESS(st->recv_cq, id);
		CHECK_EQ(wc.byte_len, length);
		CHECK_EQ(wc.qp_num, st->qp->qp_num);
		CHECK_EQ(wc.src_qp, st->remote.qpn);
		CHECK_EQ(wc.wc_flags, has_immediate ? IBV_WC_WITH_IMM : 0);
		CHECK(!has_immediate || wc.imm_data == id);
	}
	peer_sync(st->peer);
	CHECK_ONLY_PATTERN(&st->buffer, 3, length, id);
}

TEST(each_opcode_carries_its_data, each_mode, each_efa_mode, two_hosts, efa_two_hosts, lossy, efa_lossy)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
						      IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE,
						      IBV_WR_RDMA_WRITE_WITH_IMM };
	static const size_t lengths[] = { 0, 1, 8, 984, 985, 4056, 4097, EFA_MAX_SEND, 3 * MIB + 1 };
	struct station *st = station_pair(PLAN(.size = 3 * MIB + KIB));
	uint64_t id = 1;

	FOR_EACH(opcode, opcodes)
		FOR_EACH(length, lengths)
			if (*length <= longest_send() ||
			    (*opcode != IBV_WR_SEND && *opcode != IBV_WR_SEND_WITH_IMM))
				carry(st, *opcode, *length, id++);
	CHECK_GE(counter(st->peer->is_child ? "bytes" : "packets_received"),
		 st->peer->is_child ? 9 * MIB : is_set("SOFTHCA_WIRE"));
}

TEST(an_error_fails_one_request, each_mode, each_efa_mode, two_hosts, efa_two_hosts)
{
	struct station *st = station_pair(PLAN());
	struct contact *to = &st->remote, wrong = *to;
	struct ibv_mr *own = st->buffer.mr;

	if (!st->peer->is_child) {
		receive(st, 1, 0, 8);
		receive(st, 2, 0, KIB);
		peer_sync(st->peer);
		CHECK_EQ(EXPECT_WC(st->recv_cq, 1, IBV_WC_LOC_LEN_ERR).vendor_err, on_efa() ? 6 : 0);
		CHECK_EQ(EXPECT_SUCCESS(st->recv_cq, 2).byte_len, 100);
		CHECK_EQ(qp_state(st->qp), IBV_QPS_RTS);
		EXPECT_NO_ASYNC_EVENT(st->context);
		return;
	}
	peer_sync(st->peer);
	wrong.rkey ^= 0x100;
	FAILS(st, &wrong, IBV_WR_RDMA_WRITE, 8, IBV_WC_REM_ACCESS_ERR, 7);
	FAILS(st, &wrong, IBV_WR_RDMA_READ, 8, IBV_WC_REM_ACCESS_ERR, 7);
	FAILS(st, &wrong, IBV_WR_RDMA_WRITE_WITH_IMM, 8, IBV_WC_REM_ACCESS_ERR, 7);
	wrong = *to;
	wrong.addr += st->buffer.size - 5000;
	FAILS(st, &wrong, IBV_WR_RDMA_WRITE, 5001, IBV_WC_REM_ACCESS_ERR, 7);
	/* Of a process that lives, and of one that does not. */
	wrong = through(st, *to, to->qpn ^ 0x80);
	FAILS(st, &wrong, IBV_WR_SEND, 8, IBV_WC_REM_INV_RD_REQ_ERR, 9);
	wrong = through(st, *to, on_efa() ? 0xfb00 : 0xfb0000);
	FAILS(st, &wrong, IBV_WR_SEND, 8, IBV_WC_REM_INV_RD_REQ_ERR, 9);
	st->buffer.mr = &(struct ibv_mr){ .lkey = own->lkey ^ 0x100 };
	FAILS(st, to, IBV_WR_SEND, 8, IBV_WC_LOC_PROT_ERR, 5);
	FAILS(st, to, IBV_WR_RDMA_READ, 8, IBV_WC_LOC_PROT_ERR, 5);
	st->buffer.mr = own;
	FAILS(st, to, IBV_WR_SEND, 9, IBV_WC_REM_INV_REQ_ERR, 11);
	TRY(st, to, IBV_WR_SEND, 100, IBV_WC_SUCCESS);
	CHECK_EQ(qp_state(st->qp), IBV_QPS_RTS);
}

TEST(a_handle_of_another_pd_fails_its_request, once, efa)
{
	struct station *st = station_open(PLAN()), *other = station_open(PLAN());
	struct contact to = reach(other, contact_of(other));

	FAILS(st, &to, IBV_WR_SEND, 8, IBV_WC_LOC_QP_OP_ERR, 4);
}

TEST(a_message_waits_for_its_receive_and_lets_rdma_pass)
{
	struct station *st = station_pair(PLAN());

	if (st->peer->is_child) {
		post_to(st, &st->remote, IBV_WR_SEND, 1, 0, 8);
		post_to(st, &st->remote, IBV_WR_RDMA_WRITE, 2, 8, 8);
		EXPECT_SUCCESS(st->send_cq, 2);
		EXPECT_NO_WC(st->send_cq);
		peer_sync(st->peer);
		/* With nobody polling, the device's own thread tries again. */
		peer_sync(st->peer);
		EXPECT_SUCCESS(st->send_cq, 1);
		CHECK_GE(counter("rnr_naks"), 1);
	} else {
		peer_sync(st->peer);
		receive(st, 1, 0, 8);
		EXPECT_SUCCESS(st->recv_cq, 1);
		peer_sync(st->peer);
	}
}

TEST(messages_that_find_no_receive_fail_together_and_never_arrive)
{
	struct station *st = station_pair(PLAN(.rnr_retry = 2));
	const int count = 100;

	if (st->peer->is_child) {
		for (int i = 0; i < count; i++)
			post_to(st, &st->remote, IBV_WR_SEND, 1, 0, 5000);
		for (int i = 0; i < count; i++)
			CHECK_EQ(EXPECT_WC(st->send_cq, 1, IBV_WC_RNR_RETRY_EXC_ERR).vendor_err,
				 on_efa() ? 10 : 0);
		peer_sync(st->peer);
		peer_sync(st->peer);
		TRY(st, &st->remote, IBV_WR_SEND, 1, IBV_WC_SUCCESS);
	} else {
		peer_sync(st->peer);
		receive(st, 1, 0, 5000);
		EXPECT_NO_WC(st->recv_cq);
		peer_sync(st->peer);
		CHECK_EQ(EXPECT_SUCCESS(st->recv_cq, 1).byte_len, 1);
	}
}

TEST(a_slow_or_dead_peer_holds_up_no_other)
{
	struct peer *peers[3];
	struct contact to[3];
	struct station *st;
	int ended[2] = { 0 };

	FOR_EACH(peer, peers) {
		*peer = peer_fork();
		if (!(*peer)->is_child) {
			meet_peer(station_open(PLAN()), *peer);
			return;
		}
	}
	st = station_open(PLAN());
	for (int i = 0; i < 3; i++)
		to[i] = meet_peer(st, peers[i]);
	peer_stop(peers[0]);
	peer_kill(peers[1]);
	for (int i = 0; i < 200; i++)
		post_to(st, &to[i % 2], IBV_WR_SEND, i % 2, 0, 8000);
	for (int i = 0; i < 1000; i++) {
		struct ibv_wc wc;

		post_to(st, &to[2], IBV_WR_RDMA_WRITE, 2, 0, 8000);
		while ((wc = WAIT_WC(st->send_cq)).wr_id != 2)
			ended[wc.wr_id]++;
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	}
	/* The stopped one has no receive, and on SRD would be waited for for ever. */
	CHECK(!on_efa() || !ended[0]);
	peer_kill(peers[0]);
	for (int left = 200 - ended[0] - ended[1]; left; left--)
		CHECK_NE(WAIT_WC(st->send_cq).status, IBV_WC_SUCCESS);
}

TEST(a_silent_peer_times_out, udp, efa_udp)
{
	struct station *st = station_pair(PLAN());
	struct contact stranger;
	uint32_t second = peer_swap(st->peer, add_qp(st)->qp_num);

	if (!st->peer->is_child)
		return;
	stranger = through(st, st->remote, second);
	TRY(st, &st->remote, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
	peer_stop(st->peer);
	post_to(st, &stranger, IBV_WR_RDMA_WRITE, 15, 0, 8);
	for (int i = 0; i < 200; i++)
		post_to(st, &st->remote, IBV_WR_RDMA_WRITE, 13, 0, 8);
	for (int i = 0; i < 201; i++) {
		struct ibv_wc wc = WAIT_WC(st->send_cq);

		CHECK_EQ(wc.status, IBV_WC_RESP_TIMEOUT_ERR);
		CHECK_EQ(wc.vendor_err, on_efa() ? wc.wr_id : 0);
	}
	peer_continue(st->peer);
	TRY(st, &st->remote, IBV_WR_RDMA_READ, 8, IBV_WC_SUCCESS);
}

TEST(a_port_that_comes_back_loses_nothing)
{
	struct station *st = station_pair(PLAN());

	if (!st->peer->is_child)
		return;
	TRY(st, &st->remote, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
	CHECK_OK(system("softhca port down >/dev/null"));
	post_to(st, &st->remote, IBV_WR_RDMA_WRITE, 1, 0, 8);
	EXPECT_NO_WC(st->send_cq);
	CHECK_OK(system("softhca port up >/dev/null"));
	EXPECT_SUCCESS(st->send_cq, 1);
}

TEST(the_error_state_flushes_what_waits)
{
	struct station *st = station_pair(PLAN());

	if (!st->peer->is_child)
		return;
	receive(st, 2, 0, 8);
	post_to(st, &st->remote, IBV_WR_SEND, 1, 0, 8);
	EXPECT_NO_WC(st->send_cq);
	CHECK_OK(ibv_modify_qp(st->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK_EQ(EXPECT_WC(st->send_cq, 1, IBV_WC_WR_FLUSH_ERR).vendor_err, on_efa());
	CHECK_EQ(EXPECT_WC(st->recv_cq, 2, IBV_WC_WR_FLUSH_ERR).qp_num, st->qp->qp_num);
	CHECK_OK(ibv_destroy_qp(st->qp));
}

TEST(a_message_raises_an_event)
{
	struct station *st = station_pair(PLAN(.channel = true));
	struct ibv_cq *cq = st->peer->is_child ? st->send_cq : st->recv_cq;

	receive(st, 1, 0, 8000);
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	peer_sync(st->peer);
	if (st->peer->is_child)
		post_to(st, &st->remote, IBV_WR_SEND, 1, 0, 8000);
	EXPECT_CQ_EVENT(cq);
	EXPECT_SUCCESS(cq, 1);
}

#define STREAM 1500
#define SLOT 9000

/*
 * Sends STREAM checked messages, and posts again those that RNR fails. Each must arrive once.
 * Returns how many completions this side got out of turn.
 */
static int stream(struct station *st)
{
	const uint32_t depth = st->plan.depth;
	static uint8_t seen[STREAM];
	uint32_t posted = 0, highest = 0;
	int late = 0;

	for (uint32_t slot = 0; slot < depth; slot++)
		receive(st, slot, slot * SLOT, SLOT);
	peer_sync(st->peer);
	for (int done = 0; done < STREAM;) {
		struct ibv_wc wc;
		uint32_t id;

		for (; st->peer->is_child && posted < STREAM && (posted < depth || seen[posted - depth]);
		     posted++) {
			fill_pattern(st->buffer.data + posted % depth * SLOT, posted * 5, posted);
			post_to(st, &st->remote, IBV_WR_SEND_WITH_IMM, posted, posted % depth * SLOT,
				posted * 5);
		}
		wc = WAIT_WC(st->peer->is_child ? st->send_cq : st->recv_cq);
		id = st->peer->is_child ? wc.wr_id : wc.imm_data;
		if (wc.status == IBV_WC_RNR_RETRY_EXC_ERR) {
			post_to(st, &st->remote, IBV_WR_SEND_WITH_IMM, id, id % depth * SLOT, id * 5);
			continue;
		}
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		CHECK(id < STREAM && !seen[id]++);
		if (!st->peer->is_child) {
			CHECK_EQ(wc.byte_len, id * 5);
			CHECK_PATTERN(st->buffer.data + wc.wr_id * SLOT, wc.byte_len, id);
			receive(st, wc.wr_id, wc.wr_id * SLOT, SLOT);
		}
		late += id < highest;
		highest = id > highest ? id : highest;
		done++;
	}
	peer_sync(st->peer);
	EXPECT_NO_WC(st->recv_cq);
	return late;
}

static struct station *pair_with_faults(const char *faults, const struct plan *plan)
{
	struct plan roomy = *plan;

	roomy.size = plan->depth * SLOT;
	CHECK_OK(setenv("SOFTHCA_FAULT", faults, 1));
	return station_pair(&roomy);
}

TEST(relaxed_reorders_delivery_and_completions, each_mode, each_efa_mode, two_hosts, efa_two_hosts)
{
	CHECK_GE(stream(pair_with_faults("relaxed", PLAN(.depth = 32))), STREAM / 10);
}

TEST(forced_rnr_fails_a_share_of_the_messages)
{
	CHECK_GE(stream(pair_with_faults("rnr=60%", PLAN(.depth = 32, .rnr_retry = 3))), 1);
	CHECK_GE(counter("rnr_naks"), STREAM / 10);
}

TEST(forced_rnr_only_delays_endless_retries, efa)
{
	struct station *st = pair_with_faults("rnr=1", PLAN());

	receive(st, 1, 0, 8);
	TRY(st, &st->remote, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	EXPECT_SUCCESS(st->recv_cq, 1);
	CHECK_GE(counter("rnr_naks"), 1);
}

TEST(a_faulty_link_delivers_each_message_once, packets, udp, efa_packets, efa_udp)
{
	stream(pair_with_faults("drop=2%,duplicate=5%,reorder=5%,corrupt=1%", PLAN(.depth = 32)));
	CHECK_GE(counter("retransmits"), 1);
	CHECK_GE(counter("duplicates"), 1);
}

TEST(an_ordered_qp_keeps_its_order_under_faults, each_mode, lossy)
{
	struct softhcadv_qp_semantics ordered = { .comp_mask = SOFTHCADV_QP_SEMANTICS_MASK_MSG_ORDER,
						  .msg_order = SOFTHCADV_QP_ORDER_SAS };

	CHECK_EQ(stream(pair_with_faults("relaxed", PLAN(.depth = 32, .semantics = &ordered))), 0);
}

TEST(long_messages_of_two_senders_fill_their_own_receives, each_mode)
{
	const size_t length = longest_send();
	struct peer *senders[2];
	struct station *st;

	for (int i = 0; i < 2; i++) {
		senders[i] = peer_fork();
		if (senders[i]->is_child)
			continue;
		st = station_open(PLAN(.size = length));
		fill_pattern(st->buffer.data, length, i);
		meet_peer(st, senders[i]);
		for (int n = 0; n < 3; n++)
			post_to(st, &st->remote, IBV_WR_SEND_WITH_IMM, i, 0, length);
		for (int n = 0; n < 3; n++)
			EXPECT_SUCCESS(st->send_cq, i);
		return;
	}
	st = station_open(PLAN(.size = 6 * length));
	for (int n = 0; n < 6; n++)
		receive(st, n, n * length, length);
	FOR_EACH(sender, senders)
		meet_peer(st, *sender);
	for (int n = 0; n < 6; n++) {
		struct ibv_wc wc = WAIT_WC(st->recv_cq);

		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		CHECK_PATTERN(st->buffer.data + wc.wr_id * length, length, wc.imm_data);
	}
}

#define HOSTS 4
#define QPS_EACH 250

static void send_to_all(struct station *st, struct contact *to, int step)
{
	for (int i = 0; i < HOSTS * QPS_EACH; i += step)
		TRY(st, &to[i], IBV_WR_SEND, 8, IBV_WC_SUCCESS);
}

TEST(a_thousand_peers_cost_at_most_256_bytes_each)
{
	static struct contact to[HOSTS * QPS_EACH];
	struct peer *peers[HOSTS];
	struct station *st;
	long before;

	FOR_EACH(peer, peers) {
		*peer = peer_fork();
		if ((*peer)->is_child)
			continue;
		st = station_open(PLAN(.depth = 4));
		meet_peer(st, *peer);
		for (int i = 0; i < QPS_EACH; i++) {
			struct ibv_qp *qp = add_qp(st);

			for (int n = 0; n < 3; n++)
				receive_on(st, qp, qp->qp_num, 0, 8);
			peer_swap(*peer, qp->qp_num);
		}
		for (int n = 0; n < 2 * QPS_EACH + 1; n++) {
			struct ibv_wc wc = WAIT_WC(st->recv_cq);

			CHECK(wc.status == IBV_WC_SUCCESS && wc.qp_num == wc.wr_id);
		}
		return;
	}
	st = station_open(PLAN());
	for (int host = 0; host < HOSTS; host++) {
		struct contact first = meet_peer(st, peers[host]);

		for (int i = 0; i < QPS_EACH; i++)
			to[host * QPS_EACH + i] = through(st, first, peer_swap(peers[host], 0));
	}
	/* What a process costs is not counted. */
	send_to_all(st, to, QPS_EACH);
	before = status_field(getpid(), "RssAnon:");
	send_to_all(st, to, 1);
	send_to_all(st, to, 1);
	before = (status_field(getpid(), "RssAnon:") - before) * KIB / ARRAY_SIZE(to);
	fprintf(stderr, "%ld bytes for each peer\n", before);
	CHECK_LE(before, 256);
}
