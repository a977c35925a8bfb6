/* XRC: one receiving QP that feeds the SRQs of several processes, and outlives its creator. */
#include <fcntl.h>

#include "support/remote.h"
#include "support/srq.h"

MODES(each_mode);

#define DOMAIN_FILE "domain"
#define LENGTH 5000
#define XRC_OPTIONS OPTIONS(.type = IBV_QPT_XRC_SEND, .timeout = short_timeout(), .retry_cnt = 3)

/* Each process that receives has one of each. */
static struct ibv_xrcd *xrcd;
static struct ibv_srq *srq;

static uint32_t join_domain(struct endpoint *ep, const char *path)
{
	xrcd = MUST(open_domain(ep->context, path, O_CREAT));
	srq = create_xrc_srq(ep, xrcd);
	return srq_number(srq);
}

/* Returns an endpoint with a receiving QP, connected to a remote that sends. */
static struct endpoint *receive_in(const char *path)
{
	struct peer *sender = remote_spawn(XRC_OPTIONS);
	struct endpoint *ep = endpoint_open(XRC_OPTIONS);

	join_domain(ep, path);
	ep = endpoint_in_domain(ep, xrcd);
	remote_connect(ep, sender);
	return ep;
}

/* Another process for remote_call(), which is not connected to anything. */
static struct endpoint *spawn_neighbour(void)
{
	struct endpoint *handle = MUST(calloc(1, sizeof(*handle)));

	handle->peer = remote_spawn(XRC_OPTIONS);
	return handle;
}

static uint64_t join_shared_domain(struct endpoint *ep, const struct request *unused)
{
	return join_domain(ep, DOMAIN_FILE);
}

static uint64_t post_receive(struct endpoint *ep, const struct request *request)
{
	return post_srq_recv(ep, srq, request->seed, 0, LENGTH);
}

/* Returns the number of the QP that the message came through. */
static uint64_t take_message(struct endpoint *ep, const struct request *request)
{
	struct ibv_wc wc = EXPECT_SUCCESS(ep->recv_cq, request->seed);

	CHECK_EQ(wc.byte_len, LENGTH);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, LENGTH, request->seed);
	return wc.qp_num;
}

static void deliver_here(struct endpoint *ep, uint32_t qpn, uint64_t seed)
{
	struct request send = { IBV_WR_SEND, .length = LENGTH, .seed = seed,
				.srqn = srq_number(srq) };

	CHECK_OK(post_receive(ep, &send));
	CHECK_OK(remote_call(ep, perform, &send));
	CHECK_EQ(take_message(ep, &send), qpn);
}

static struct ibv_qp *open_qp(struct ibv_xrcd *domain, uint32_t qpn)
{
	struct ibv_qp_open_attr attr = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = qpn,
		.xrcd = domain,
		.qp_type = IBV_QPT_XRC_RECV,
	};

	return ibv_open_qp(domain->context, &attr);
}

TEST_EACH_API(every_operation_works, each_mode, ipv4, ipv6)
{
	struct endpoint *ep = receive_in(NULL);
	uint64_t *word = (uint64_t *)ep->buffer.data, addr = (uintptr_t)word;
	uint32_t rkey = ep->buffer.mr->rkey, srqn = srq_number(srq);

	deliver_here(ep, ep->qp->qp_num, 1);
	REMOTE_DOES(ep, IBV_WR_RDMA_READ, addr, rkey, LENGTH, 1, srqn);

	CHECK_OK(post_srq_recv(ep, srq, 2, 0, 0));
	REMOTE_DOES(ep, IBV_WR_RDMA_WRITE_WITH_IMM, addr, rkey, LENGTH, 2, srqn);
	CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, 2).imm_data, IMMEDIATE);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, LENGTH, 2);

	*word = 40;
	REMOTE_DOES(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, addr, rkey, sizeof(*word), 2, srqn);
	CHECK_EQ(*word, 42);
}

TEST_EACH_API(one_qp_feeds_two_processes)
{
	struct endpoint *neighbour = spawn_neighbour(), *ep = receive_in(DOMAIN_FILE);
	struct request send = { IBV_WR_SEND, .length = LENGTH };

	send.srqn = remote_call(neighbour, join_shared_domain, NULL);
	CHECK_NE(send.srqn, srq_number(srq));
	for (send.seed = 1; send.seed < 4; send.seed++) {
		CHECK_OK(remote_call(neighbour, post_receive, &send));
		CHECK_OK(remote_call(ep, perform, &send));
		deliver_here(ep, ep->qp->qp_num, 10 + send.seed);
		CHECK_EQ(remote_call(neighbour, take_message, &send), ep->qp->qp_num);
	}
}

TEST(srq_of_another_domain_is_out_of_reach)
{
	struct endpoint *neighbour = spawn_neighbour(), *ep = receive_in("another");
	struct request send = { IBV_WR_SEND, .length = LENGTH };

	send.srqn = remote_call(neighbour, join_shared_domain, NULL);
	CHECK_OK(remote_call(neighbour, post_receive, &send));
	CHECK_EQ(remote_call(ep, perform, &send), IBV_WC_REM_INV_REQ_ERR);
	WAIT_UNTIL(qp_state(ep->qp) == IBV_QPS_ERR);
}

TEST(keys_belong_to_the_srqs_protection_domain)
{
	struct endpoint *ep = receive_in(NULL);
	struct buffer other = buffer_create(MUST(ibv_alloc_pd(ep->context)), LENGTH, 0, ACCESS_ALL);

	REMOTE_GETS(IBV_WC_REM_ACCESS_ERR, ep, IBV_WR_RDMA_WRITE, (uintptr_t)other.data,
		    other.mr->rkey, LENGTH, .srqn = srq_number(srq));
	CHECK_UNTOUCHED(&other);
}

static uint64_t create_receiving_qp(struct endpoint *ep, const struct request *unused)
{
	join_domain(ep, DOMAIN_FILE);
	ep->qp = endpoint_in_domain(ep, xrcd)->qp;
	return ep->qp->qp_num;
}

static uint64_t leave(struct endpoint *ep, const struct request *unused)
{
	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_OK(ibv_destroy_srq(srq));
	return ibv_close_xrcd(xrcd);
}

enum parting { LETS_GO, EXITS, IS_KILLED };

static void outlive_creator(enum parting parting)
{
	struct peer *sender = remote_spawn(XRC_OPTIONS);
	struct endpoint *creator = spawn_neighbour(), *ep = endpoint_open(XRC_OPTIONS);
	uint32_t qpn = remote_call(creator, create_receiving_qp, NULL);
	struct ibv_qp *second;

	join_domain(ep, DOMAIN_FILE);
	ep->qp = MUST(open_qp(xrcd, qpn));
	CHECK_EQ(ep->qp->qp_num, qpn);
	remote_connect(ep, sender);
	deliver_here(ep, qpn, 1);

	if (parting != IS_KILLED)
		CHECK_OK(remote_call(creator, leave, NULL));
	if (parting != LETS_GO)
		peer_kill(creator->peer);
	deliver_here(ep, qpn, 2);
	CHECK_GE(qp_state(ep->qp), IBV_QPS_RTR);

	/* It goes on through a second handle, and can be connected anew. */
	second = MUST(open_qp(xrcd, qpn));
	CHECK_OK(ibv_destroy_qp(ep->qp));
	ep->qp = second;
	deliver_here(ep, qpn, 3);
	remote_connect(ep, sender);
	move_qp(ep, IBV_QPS_RESET);
	move_qp(ep, IBV_QPS_INIT);
	move_qp(ep, IBV_QPS_RTR);
	deliver_here(ep, qpn, 4);
	CHECK(EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_COMM_EST).element.qp == second);

	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_REFUSED(open_qp(xrcd, qpn), EINVAL);
	CHECK_OK(post_receive(ep, REQUEST()));
	REMOTE_GETS(IBV_WC_RETRY_EXC_ERR, ep, IBV_WR_SEND, .srqn = srq_number(srq));
}

TEST(opened_qp_outlives_a_creator_that_leaves)
{
	outlive_creator(EXITS);
}

TEST(opened_qp_outlives_its_creators_handle)
{
	outlive_creator(LETS_GO);
}

TEST(opened_qp_outlives_a_creator_that_is_killed, each_mode, ipv4, ipv6)
{
	outlive_creator(IS_KILLED);
}

/* librdmacm takes the PD of an id from its QP. */
TEST(receiving_qp_keeps_what_it_was_created_with, once)
{
	struct endpoint *ep = endpoint_open(XRC_OPTIONS);
	struct ibv_qp_init_attr_ex attr = { .qp_type = IBV_QPT_XRC_RECV, .pd = ep->pd,
					    .send_cq = ep->send_cq, .recv_cq = ep->recv_cq,
					    .comp_mask = IBV_QP_INIT_ATTR_XRCD };
	struct ibv_qp *qp;

	attr.xrcd = MUST(open_domain(ep->context, NULL, O_CREAT));
	qp = MUST(ibv_create_qp_ex(ep->context, &attr));
	CHECK(qp->pd == ep->pd && qp->send_cq == ep->send_cq && qp->recv_cq == ep->recv_cq);
	attr.qp_type = IBV_QPT_XRC_SEND;
	attr.comp_mask = IBV_QP_INIT_ATTR_PD;
	CHECK(MUST(ibv_create_qp_ex(ep->context, &attr))->recv_cq == ep->recv_cq);
}

TEST(domain_is_opened_like_a_file, once)
{
	struct endpoint *neighbour = spawn_neighbour();
	struct ibv_context *context = open_device();

	CHECK_REFUSED(open_domain(context, DOMAIN_FILE, 0), EAGAIN);
	remote_call(neighbour, join_shared_domain, NULL);
	CHECK_REFUSED(open_domain(context, DOMAIN_FILE, O_CREAT | O_EXCL), EINVAL);
	CHECK_OK(link(DOMAIN_FILE, "same-inode"));
	CHECK_OK(ibv_close_xrcd(MUST(open_domain(context, "same-inode", 0))));

	/* It ends with its last user. */
	peer_kill(neighbour->peer);
	WAIT_UNTIL(open_domain(context, DOMAIN_FILE, O_CREAT | O_EXCL));
}

TEST(misuse_is_refused, once)
{
	struct endpoint *ep = receive_in(NULL);
	struct ibv_xrcd *other = MUST(open_domain(ep->context, NULL, O_CREAT));
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 0, NULL, 0);

	CHECK_REFUSED(open_qp(other, ep->qp->qp_num), EINVAL);
	CHECK_REFUSED(open_qp(xrcd, ep->remote.qpn), EINVAL);
	CHECK_EQ(post_wr(ep->qp, &wr), EINVAL);
	CHECK_EQ(post_recv_list(ep->qp, 0, NULL, 0), EINVAL);
	CHECK_EQ(post_recv_list(create_qp(ep), 0, NULL, 0), EINVAL);

	CHECK_EQ(ibv_close_xrcd(xrcd), EBUSY);
	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_EQ(ibv_close_xrcd(xrcd), EBUSY);
	CHECK_OK(ibv_destroy_srq(srq));
	CHECK_OK(ibv_close_xrcd(xrcd));
}
