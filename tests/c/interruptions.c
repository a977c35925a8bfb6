/* A process that is interrupted at the worst moment harms no other. */
#include <fcntl.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "support/pages.h"
#include "support/remote.h"
#include "support/srq.h"
#include "support/trace.h"

#define DOMAIN_FILE "domain"

/* Takes several doorbells, and long enough that a copy is nearly always under way. */
#define LONG (3 * MIB)
#define XRC_OPTIONS(...) OPTIONS(.type = IBV_QPT_XRC_SEND, .size = LONG, __VA_ARGS__)

/* For a child: has its parent step through what comes between two of these. */
static void bound_steps(bool first)
{
	CHECK(!first || !ptrace(PTRACE_TRACEME, 0, NULL, NULL));
	CHECK_OK(raise(SIGSTOP));
}

/* Runs one instruction of the child's. Returns false after the last, and lets it go. */
static bool step(struct peer *child, int count)
{
	int status;

	note("after %d instructions", count);
	if (!count)
		CHECK_EQ(waitpid(child->pid, &status, 0), child->pid);
	do {
		CHECK_OK(ptrace(PTRACE_SINGLESTEP, child->pid, NULL, NULL));
		CHECK_EQ(waitpid(child->pid, &status, 0), child->pid);
		CHECK(WIFSTOPPED(status));
	} while (WSTOPSIG(status) == SIGTRAP && is_reading_the_clock(child));
	if (WSTOPSIG(status) == SIGTRAP)
		return true;
	CHECK_GE(count, 100);
	CHECK_OK(ptrace(PTRACE_DETACH, child->pid, NULL, NULL));
	return false;
}

/* Sends a datagram to ourselves, and returns how many of the other's came before it. */
static int send_to_self(struct endpoint *ep)
{
	CHECK_OK(perform(ep, REQUEST(IBV_WR_SEND, .length = 2)));
	for (int theirs = 0;; theirs++) {
		struct ibv_wc wc = WAIT_WC(ep->recv_cq);

		post_recv(ep, wc.wr_id, wc.wr_id * KIB, KIB);
		if (wc.byte_len == GRH_SIZE + 2)
			return theirs;
	}
}

/* What a stopped process does not hold up, a killed one does not either. */
TEST(sender_stops_at_each_instruction)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD, .depth = 4));
	int theirs = 0;

	for (int id = 1; id <= 4; id++)
		post_recv(ep, id, id * KIB, KIB);
	peer_sync(ep->peer);
	if (!ep->initiator) {
		CHECK_OK(perform(ep, REQUEST(IBV_WR_SEND, .length = 1)));
		for (int half = 0; half < 2; half++) {
			bound_steps(true);
			post_op(ep, IBV_WR_SEND, 1, 0, 1);
			bound_steps(false);
		}
		return;
	}
	ep->remote = endpoint_address(ep);
	/* Half of the instructions at a time, or it would never win a receive. */
	for (int half = 0; half < 2; half++)
		for (int count = 0; step(ep->peer, count); count++)
			theirs += count / 200 % 2 == half ? send_to_self(ep) : 0;
	CHECK_EQ(theirs + send_to_self(ep), 3);
}

/* The target polls a message and arms its CQ while the sender is still finishing that message. */
TEST_EACH_API(arming_behind_a_slow_sender_loses_no_event)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true));
	struct ibv_wc wc;

	for (int delay = 0; delay < 64; delay = 2 * delay + 1) {
		int arm_at = -1;

		post_recv(ep, 1, 0, KIB);
		post_recv(ep, 2, 0, KIB);
		peer_sync(ep->peer);
		if (!ep->initiator) {
			bound_steps(true);
			post_op(ep, IBV_WR_SEND, 1, 0, 8);
			bound_steps(false);
			peer_sync(ep->peer);
			post_op(ep, IBV_WR_SEND, 2, 0, 8);
			continue;
		}
		for (int count = 0; step(ep->peer, count); count++) {
			if (arm_at < 0 && poll_wc(ep->recv_cq, &wc))
				arm_at = count + delay;
			if (count == arm_at)
				CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
		}
		EXPECT_NO_CQ_EVENT(ep->channel);
		peer_sync(ep->peer);
		EXPECT_CQ_EVENT(ep->recv_cq);
		EXPECT_SUCCESS(ep->recv_cq, 2);
	}
}

/* One more than a sender can have on their way into a CQ. */
#define CROWD 4096

static struct endpoint *crowder;

/* Runs in the middle of a copy into a receive. */
static void crowd_the_cq(int signal)
{
	protect_unseen(crowder->buffer.data, crowder->buffer.size, PROT_READ);
	for (int sent = 0; sent < CROWD - 1; sent++) {
		post_op(crowder, IBV_WR_SEND, 2, 0, 0);
		EXPECT_SUCCESS(crowder->send_cq, 2);
	}
}

TEST(receive_is_given_back_to_a_stopped_owner_with_a_crowded_cq, mapped)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD, .depth = CROWD));

	for (int id = 0; id < CROWD; id++)
		post_recv(ep, id, 0, KIB);
	peer_sync(ep->peer);
	if (!ep->initiator) {
		for (int id = 1; id <= CROWD; id++)
			EXPECT_SUCCESS(ep->recv_cq, id % CROWD);
		return;
	}
	crowder = endpoint_on_srq(ep, NULL);
	bring_up(crowder);
	peer_stop(ep->peer);
	signal(SIGSEGV, crowd_the_cq);
	protect_unseen(ep->buffer.data, ep->buffer.size, PROT_NONE);
	post_op(ep, IBV_WR_SEND, 1, 0, 100);
	move_qp(ep, IBV_QPS_RESET);
	peer_continue(ep->peer);
	while (!is_readable(ep->peer->socket, 1))
		CHECK_OK(perform(crowder, REQUEST(IBV_WR_SEND)));
}

struct xrc {
	struct endpoint *sender, *target;
	struct ibv_srq *srq;
};

static void connect_xrc(struct xrc *xrc)
{
	xrc->sender->remote = endpoint_address(xrc->target);
	xrc->target->remote = endpoint_address(xrc->sender);
	bring_up(xrc->target);
	bring_up(xrc->sender);
}

/* Both ends and the SRQ, in this process. Each end has its own buffer. */
static struct xrc xrc_to_self(void)
{
	struct xrc xrc = { endpoint_open(XRC_OPTIONS()), endpoint_open(XRC_OPTIONS()) };
	struct ibv_xrcd *xrcd = MUST(open_domain(xrc.target->context, DOMAIN_FILE, O_CREAT));

	xrc.srq = create_xrc_srq(xrc.target, xrcd);
	xrc.target = endpoint_in_domain(xrc.target, xrcd);
	connect_xrc(&xrc);
	return xrc;
}

static void post_send(struct xrc *xrc, struct ibv_sge *list, int count)
{
	struct ibv_send_wr wr = make_wr(xrc->sender, IBV_WR_SEND, 1, list, 0);

	wr.num_sge = count;
	wr.qp_type.xrc.remote_srqn = srq_number(xrc->srq);
	CHECK_OK(post_wr(xrc->sender->qp, &wr));
}

TEST(xrc_holder_stops_at_each_instruction)
{
	struct peer *peer = peer_fork();
	struct xrc xrc;

	if (!peer->is_child) {
		struct ibv_qp_open_attr attr = {
			.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD |
				     IBV_QP_OPEN_ATTR_TYPE,
			.qp_num = peer_swap(peer, 0),
			.xrcd = MUST(open_domain(open_device(), DOMAIN_FILE, O_CREAT)),
			.qp_type = IBV_QPT_XRC_RECV,
		};
		struct ibv_qp *qp = MUST(ibv_open_qp(attr.xrcd->context, &attr));
		struct ibv_qp_attr change = { .min_rnr_timer = 5 };

		/* Once before, so that the dynamic linker is not stepped through. */
		CHECK_OK(ibv_modify_qp(qp, &change, IBV_QP_MIN_RNR_TIMER));
		bound_steps(true);
		CHECK_OK(ibv_modify_qp(qp, &change, IBV_QP_MIN_RNR_TIMER));
		return bound_steps(false);
	}
	xrc = xrc_to_self();
	peer_swap(peer, xrc.target->qp->qp_num);
	for (int count = 0; step(peer, count); count++) {
		CHECK_OK(post_srq_recv(xrc.target, xrc.srq, 1, 0, 0));
		post_send(&xrc, NULL, 0);
		EXPECT_SUCCESS(xrc.sender->send_cq, 1);
		EXPECT_SUCCESS(xrc.target->recv_cq, 1);
	}
}

/* With one receive in the SRQ, which must be there for the next message. */
TEST(abandoned_xrc_send_gives_back_its_receive, each_mode)
{
	struct xrc xrc = xrc_to_self();
	struct ibv_sge whole = buffer_sge(&xrc.sender->buffer, 0, LONG);
	struct ibv_sge halves[2] = { whole, whole };
	struct ibv_wc wc;

	halves[0].length = halves[1].length = LONG / 2;
	halves[1].lkey++;
	for (int round = 0; round < 6; round++) {
		CHECK_OK(post_srq_recv(xrc.target, xrc.srq, round, 0, LONG));
		if (round % 2) {
			post_send(&xrc, &whole, 1);
			move_qp(xrc.sender, IBV_QPS_RESET);
		} else {
			post_send(&xrc, halves, 2);
			EXPECT_WC(xrc.sender->send_cq, 1, IBV_WC_LOC_PROT_ERR);
		}
		/* Packets of the old connection must not meet the new one. */
		move_qp(xrc.target, IBV_QPS_RESET);
		sleep_ms(QUIET_MS);
		/* The reset may have come too late. */
		if (poll_wc(xrc.target->recv_cq, &wc))
			CHECK_OK(post_srq_recv(xrc.target, xrc.srq, round, 0, LONG));
		connect_xrc(&xrc);
		post_send(&xrc, NULL, 0);
		EXPECT_SUCCESS(xrc.sender->send_cq, 1);
		CHECK_EQ(EXPECT_SUCCESS(xrc.target->recv_cq, round).byte_len, 0);
	}
}

TEST(xrc_send_is_whole_after_an_outage)
{
	struct xrc xrc = xrc_to_self();
	struct ibv_sge sge = buffer_sge(&xrc.sender->buffer, 0, LONG);
	const uint8_t *sent = xrc.sender->buffer.data;
	struct buffer buffers[2];
	FILE *outages = MUST(popen("for i in 1 2 3 4 5 6 7 8; do "
				   "softhca port down && softhca port up || exit; done", "r"));

	fill_pattern(xrc.sender->buffer.data, LONG, 1);
	for (int id = 0; id < 2; id++) {
		buffers[id] = buffer_create(xrc.target->pd, LONG, 0, ACCESS_ALL);
		xrc.target->buffer = buffers[id];
		CHECK_OK(post_srq_recv(xrc.target, xrc.srq, id, 0, LONG));
	}
	while (!is_readable(fileno(outages), 0)) {
		int id;

		post_send(&xrc, &sge, 1);
		EXPECT_SUCCESS(xrc.sender->send_cq, 1);
		id = WAIT_WC(xrc.target->recv_cq).wr_id;
		xrc.target->buffer = buffers[id];
		for (size_t at = 0; at < LONG; at += LONG / 64) {
			CHECK_EQ(buffers[id].data[at], sent[at]);
			buffers[id].data[at] = BLANK;
		}
		CHECK_OK(post_srq_recv(xrc.target, xrc.srq, id, 0, LONG));
	}
	CHECK_OK(pclose(outages));
}

/* Belongs to the SRQ's process, and is seen by all. */
static volatile uint8_t *memory;

static uint64_t offer_memory(struct endpoint *ep, const struct request *unused)
{
	struct ibv_xrcd *xrcd = MUST(open_domain(ep->context, DOMAIN_FILE, O_CREAT));
	struct ibv_srq *srq = create_xrc_srq(ep, xrcd);

	return (uint64_t)srq_number(srq) << 32 | register_memory(ep, (void *)memory, LONG)->rkey;
}

static uint64_t flood(struct endpoint *ep, const struct request *request)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, LONG);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);

	wr.wr.rdma.remote_addr = request->addr;
	wr.wr.rdma.rkey = request->rkey;
	wr.qp_type.xrc.remote_srqn = request->srqn;
	do
		CHECK_OK(post_wr(ep->qp, &wr));
	while (WAIT_WC(ep->send_cq).status == IBV_WC_SUCCESS);
	return 0;
}

TEST(closing_an_xrc_qp_waits_for_writes_to_other_processes)
{
	struct endpoint owner = {}, *ep;
	struct ibv_xrcd *xrcd;
	struct peer *sender;
	uint64_t offer;

	memory = mmap(NULL, LONG, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	owner.peer = remote_spawn(XRC_OPTIONS());
	sender = remote_spawn(XRC_OPTIONS(.timeout = 8));
	offer = remote_call(&owner, offer_memory, NULL);
	ep = endpoint_open(XRC_OPTIONS());
	xrcd = MUST(open_domain(ep->context, DOMAIN_FILE, O_CREAT));
	for (int round = 0; round < 20; round++) {
		ep = endpoint_in_domain(ep, xrcd);
		remote_connect(ep, sender);
		remote_start(ep, flood, REQUEST(.addr = (uintptr_t)memory, .rkey = offer,
						.srqn = offer >> 32));
		WAIT_UNTIL(memory[LONG - 1] == BLANK);
		if (round % 2)
			move_qp(ep, IBV_QPS_ERR);
		else
			CHECK_OK(ibv_destroy_qp(ep->qp));
		/* The last byte of each doorbell's part, which is written last. */
		for (size_t end = MIB; end <= LONG; end += MIB)
			memory[end - 1] = 0;
		remote_result(ep);
		for (size_t end = MIB; end <= LONG; end += MIB)
			CHECK_EQ(memory[end - 1], 0);
	}
}
