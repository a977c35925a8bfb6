/* Completion channels: when an armed CQ raises an event, and when it must not. */
#include <fcntl.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "support/srq.h"
#include "support/test.h"
#include "support/usage.h"

MODES(each_mode, virtio);

/* Returns on both sides once the target's receive is complete. */
static void deliver(struct endpoint *ep, uint64_t id, unsigned int flags)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, id, &sge, 0);

	if (!ep->initiator)
		post_recv(ep, id, 0, KIB);
	peer_sync(ep->peer);
	if (ep->initiator) {
		wr.send_flags |= flags;
		CHECK_OK(post_wr(ep->qp, &wr));
		EXPECT_SUCCESS(ep->send_cq, id);
	}
	peer_sync(ep->peer);
}

/* The CQ that deliver() completes on, on this side. */
static struct ibv_cq *busy_cq(struct endpoint *ep)
{
	return ep->initiator ? ep->send_cq : ep->recv_cq;
}

TEST_EACH_API(one_event_per_arm)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true));

	deliver(ep, 0, 0);
	EXPECT_NO_CQ_EVENT(ep->channel);

	for (int round = 0; round < 2; round++) {
		/* The target's CQ already holds entries, and arming twice is arming once. */
		CHECK_OK(ibv_req_notify_cq(busy_cq(ep), 0));
		CHECK_OK(ibv_req_notify_cq(busy_cq(ep), 0));
		EXPECT_NO_CQ_EVENT(ep->channel);
		deliver(ep, 1, 0);
		deliver(ep, 2, 0);
		EXPECT_CQ_EVENT(busy_cq(ep));
		deliver(ep, 3, 0);
		EXPECT_NO_CQ_EVENT(ep->channel);
	}
}

TEST_EACH_API(solicited_only)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true));

	CHECK_OK(ibv_req_notify_cq(busy_cq(ep), 1));
	deliver(ep, 1, 0);
	EXPECT_NO_CQ_EVENT(ep->channel);
	deliver(ep, 2, IBV_SEND_SOLICITED);
	if (ep->initiator) {
		EXPECT_NO_CQ_EVENT(ep->channel);
		return;
	}
	EXPECT_CQ_EVENT(ep->recv_cq);

	/* An error counts as solicited. */
	CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 1));
	post_recv(ep, 3, 0, KIB);
	move_qp(ep, IBV_QPS_ERR);
	EXPECT_CQ_EVENT(ep->recv_cq);
}

TEST(arming_for_all_outranks_solicited)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true));

	for (int solicited_first = 0; solicited_first < 2; solicited_first++) {
		CHECK_OK(ibv_req_notify_cq(busy_cq(ep), solicited_first));
		CHECK_OK(ibv_req_notify_cq(busy_cq(ep), !solicited_first));
		deliver(ep, 1, 0);
		EXPECT_CQ_EVENT(busy_cq(ep));
	}
}

static void sleep_for_completion(struct ibv_cq *cq, uint64_t id)
{
	struct ibv_wc wc;

	for (;;) {
		CHECK_OK(ibv_req_notify_cq(cq, 0));
		if (poll_wc(cq, &wc))
			break;
		EXPECT_CQ_EVENT(cq);
	}
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_EQ(wc.wr_id, id);
}

/* Arming races with the peer's send in every round. One lost event would hang both sides. */
TEST_EACH_API(no_wakeup_is_lost)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true));

	for (int round = 0; round < 2000; round++) {
		post_recv(ep, round, 0, KIB);
		if (!ep->initiator)
			sleep_for_completion(ep->recv_cq, round);
		post_op(ep, IBV_WR_SEND, round, KIB, 8);
		if (ep->initiator)
			sleep_for_completion(ep->recv_cq, round);
		EXPECT_SUCCESS(ep->send_cq, round);
	}
}

TEST(descriptors_can_be_nonblocking, once, virtio)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.channel = true));
	struct ibv_async_event event;
	struct ibv_cq *cq;
	void *cq_context;

	CHECK_OK(fcntl(ep->channel->fd, F_SETFL, O_NONBLOCK));
	CHECK_EQ(ibv_get_cq_event(ep->channel, &cq, &cq_context), -1);
	CHECK_EQ(errno, EAGAIN);
	CHECK_OK(fcntl(ep->context->async_fd, F_SETFL, O_NONBLOCK));
	CHECK_EQ(ibv_get_async_event(ep->context, &event), -1);
	CHECK_EQ(errno, EAGAIN);
}

static int watch(int fd, uint32_t events)
{
	int set = epoll_create1(0);

	CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ events }));
	return set;
}

/* What an epoll set reports, when it is itself polled. */
static uint32_t ready(int set, int timeout_ms)
{
	struct epoll_event event;

	return is_readable(set, timeout_ms) && epoll_wait(set, &event, 1, 0) ? event.events : 0;
}

TEST(descriptors_are_never_writable_and_each_event_is_an_edge, once)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.channel = true));
	struct endpoint *on_srq = endpoint_on_srq(ep, create_srq(ep));
	const uint32_t all = EPOLLIN | EPOLLOUT | EPOLLET;
	int unused = watch(MUST(ibv_create_comp_channel(ep->context))->fd, all);
	int completions = watch(ep->channel->fd, all), others = watch(ep->context->async_fd, all);

	move_qp(ep, IBV_QPS_INIT);
	move_qp(ep, IBV_QPS_ERR);
	for (int unread = 0; unread < 3; unread++) {
		CHECK_EQ(ready(completions, 0) | ready(others, 0) | ready(unused, 0), 0);
		CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
		post_recv(ep, 1, 0, 8);
		CHECK_EQ(ready(completions, DEADLINE_MS), EPOLLIN);
		move_qp(on_srq, IBV_QPS_RESET);
		move_qp(on_srq, IBV_QPS_INIT);
		move_qp(on_srq, IBV_QPS_ERR);
		CHECK_EQ(ready(others, DEADLINE_MS), EPOLLIN);
	}
	CHECK_EQ(write(ep->channel->fd, "", 1), -1);
}

static void use_a_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(context));

	for (int round = 0; round < 2; round++) {
		CHECK(!is_readable(channel->fd, 0));
		CHECK_OK(ibv_destroy_cq(MUST(ibv_create_cq(context, 1, NULL, channel, 0))));
	}
	CHECK_OK(ibv_destroy_comp_channel(channel));
}

TEST(a_channel_is_quiet_without_a_cq_and_leaves_nothing_behind, once, virtio)
{
	struct ibv_context *context = open_device();
	struct usage own = usage_of(getpid()), service = usage_of(service_pid());
	pid_t child = fork_bound();
	int status;

	for (int round = 0; round < 50; round++)
		use_a_channel(context);
	if (!child)
		_exit(0);
	CHECK(waitpid(child, &status, 0) == child && !status);
	CHECK_EQ(usage_of(getpid()).descriptors, own.descriptors);
	WAIT_UNTIL(usage_of(service_pid()).descriptors <= service.descriptors);
}

static void do_nothing(int signal)
{
}

/* qperf ends its tests this way. */
TEST(a_signal_interrupts_the_wait, once, virtio)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.channel = true));
	const struct itimerval every_10_ms = { { 0, 10000 }, { 0, 10000 } };
	struct ibv_cq *cq;
	void *cq_context;

	CHECK_OK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = do_nothing }, NULL));
	CHECK_OK(setitimer(ITIMER_REAL, &every_10_ms, NULL));
	CHECK_EQ(ibv_get_cq_event(ep->channel, &cq, &cq_context), -1);
	CHECK_EQ(errno, EINTR);
}

/* libibverbs would follow the pointer in an event of a CQ that is gone. */
TEST_EACH_API(destroying_a_cq_drops_only_its_events)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true));

	CHECK_OK(ibv_req_notify_cq(ep->send_cq, 0));
	CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
	post_recv(ep, 1, 0, KIB);
	post_op(ep, IBV_WR_SEND, 2, KIB, 8);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	EXPECT_SUCCESS(ep->send_cq, 2);
	peer_sync(ep->peer);

	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_OK(ibv_destroy_cq(busy_cq(ep)));
	EXPECT_CQ_EVENT(ep->initiator ? ep->recv_cq : ep->send_cq);
	EXPECT_NO_CQ_EVENT(ep->channel);
}

/* fio and Valkey acknowledge each completion rather than each event. */
TEST(too_many_acks_do_not_block_destroy)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true));

	CHECK_OK(ibv_req_notify_cq(busy_cq(ep), 0));
	deliver(ep, 1, 0);
	EXPECT_CQ_EVENT(busy_cq(ep));
	ibv_ack_cq_events(busy_cq(ep), 5);
	endpoint_close(ep);
}
