/* Asynchronous events, and how destroying an object treats its events. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>

#include "support/remote.h"
#include "support/srq.h"

static void expect_qp_event(struct endpoint *ep, enum ibv_event_type type)
{
	CHECK(EXPECT_ASYNC_EVENT(ep->context, type).element.qp == ep->qp);
	EXPECT_NO_ASYNC_EVENT(ep->context);
}

TEST(responder_hears_of_bad_requests, each_mode, virtio)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint64_t addr = (uintptr_t)ep->buffer.data;

	REMOTE_GETS(IBV_WC_REM_ACCESS_ERR, ep, IBV_WR_RDMA_READ, addr - 1, ep->buffer.mr->rkey, 8);
	expect_qp_event(ep, IBV_EVENT_QP_ACCESS_ERR);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);

	remote_connect(ep, ep->peer);
	REMOTE_GETS(IBV_WC_REM_INV_REQ_ERR, ep, IBV_WR_ATOMIC_FETCH_AND_ADD, addr + 1,
		    ep->buffer.mr->rkey, 8);
	expect_qp_event(ep, IBV_EVENT_QP_REQ_ERR);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
}

TEST(first_message_in_rtr_establishes, each_mode, virtio)
{
	static const enum ibv_qp_state states[] = { IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR };
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC };

	FOR_EACH(type, types) {
		struct endpoint *ep = with_remote(OPTIONS(.type = *type));

		FOR_EACH(state, states)
			move_qp(ep, *state);
		for (int id = 0; id < 2; id++) {
			post_recv(ep, id, 0, 8);
			REMOTE_SENDS(ep, 8, id);
			EXPECT_SUCCESS(ep->recv_cq, id);
		}
		expect_qp_event(ep, IBV_EVENT_COMM_EST);
	}
}

TEST(descriptor_can_be_non_blocking, once, virtio)
{
	struct ibv_context *context = open_device();
	struct ibv_async_event event;

	CHECK_OK(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
	CHECK_EQ(ibv_get_async_event(context, &event), -1);
	CHECK_EQ(errno, EAGAIN);
}

/* Each of these makes an object, and returns once its event is waiting to be read. */

static void wait_for_event(int fd)
{
	CHECK(is_readable(fd, DEADLINE_MS));
}

static void *qp_with_event(struct endpoint *base)
{
	struct endpoint *ep = endpoint_on_srq(base, create_srq(base));

	move_qp(ep, IBV_QPS_INIT);
	move_qp(ep, IBV_QPS_ERR);
	wait_for_event(ep->context->async_fd);
	return ep->qp;
}

static void *srq_with_event(struct endpoint *base)
{
	struct ibv_srq *srq = create_srq(base);
	struct endpoint *ep = endpoint_on_srq(base, srq);

	remote_connect(ep, base->peer);
	CHECK_OK(post_srq_recv(ep, srq, 0, 0, 8));
	CHECK_OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT));
	REMOTE_SENDS(ep, 8, 0);
	wait_for_event(ep->context->async_fd);
	CHECK_OK(ibv_destroy_qp(ep->qp));
	return srq;
}

/* Flushes receives into a new armed CQ of one entry, until `fd` has an event. */
static struct ibv_cq *flush_into_cq(struct endpoint *base, int receives, int fd)
{
	struct endpoint like = *base, *ep;

	like.recv_cq = create_cq(base, 1);
	ep = endpoint_on_srq(&like, NULL);
	CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
	move_qp(ep, IBV_QPS_INIT);
	while (receives--)
		post_recv(ep, 0, 0, 8);
	move_qp(ep, IBV_QPS_ERR);
	wait_for_event(fd);
	CHECK_OK(ibv_destroy_qp(ep->qp));
	return ep->recv_cq;
}

static void *cq_with_event(struct endpoint *base)
{
	return flush_into_cq(base, 2, base->context->async_fd);
}

static int destroy_qp(void *qp)
{
	return ibv_destroy_qp(qp);
}

static int destroy_srq(void *srq)
{
	return ibv_destroy_srq(srq);
}

static int destroy_cq(void *cq)
{
	return ibv_destroy_cq(cq);
}

static const struct kind {
	void *(*make)(struct endpoint *base);
	int (*destroy)(void *object);
} kinds[] = { { qp_with_event, destroy_qp }, { srq_with_event, destroy_srq },
	      { cq_with_event, destroy_cq } };

struct destruction {
	int (*destroy)(void *object);
	void *object;
	atomic_bool done;
	pthread_t thread;
};

static void *destroy(void *argument)
{
	struct destruction *destruction = argument;

	CHECK_OK(destruction->destroy(destruction->object));
	destruction->done = true;
	return NULL;
}

static void start_and_check_blocked(struct destruction *destruction)
{
	CHECK_OK(pthread_create(&destruction->thread, NULL, destroy, destruction));
	sleep_ms(2 * QUIET_MS);
	CHECK(!destruction->done);
}

TEST(destroy_waits_for_the_ack)
{
	struct endpoint *base = with_remote(OPTIONS());

	FOR_EACH(kind, kinds) {
		struct destruction destruction = { kind->destroy, kind->make(base) };
		struct ibv_async_event event;

		note("kind %td", kind - kinds);
		CHECK_OK(ibv_get_async_event(base->context, &event));
		CHECK(event.element.qp == destruction.object);
		start_and_check_blocked(&destruction);
		ibv_ack_async_event(&event);
		CHECK_OK(pthread_join(destruction.thread, NULL));
	}
}

TEST(destroy_purges_unread_events)
{
	struct endpoint *base = with_remote(OPTIONS());

	FOR_EACH(kind, kinds) {
		void *leaving = kind->make(base), *staying = qp_with_event(base);

		note("kind %td", kind - kinds);
		CHECK_OK(kind->destroy(leaving));
		CHECK(EXPECT_ASYNC_EVENT(base->context, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp ==
		      staying);
		EXPECT_NO_ASYNC_EVENT(base->context);
	}
}

TEST(destroy_cq_waits_for_completion_event_acks, once, virtio)
{
	struct endpoint *base = endpoint_open(OPTIONS(.channel = true));
	struct destruction destruction = { destroy_cq, flush_into_cq(base, 1, base->channel->fd) };
	struct ibv_cq *cq;
	void *cq_context;

	CHECK_OK(ibv_get_cq_event(base->channel, &cq, &cq_context));
	start_and_check_blocked(&destruction);

	/* Some programs acknowledge once per completion, which is more than once per event. */
	ibv_ack_cq_events(cq, 3);
	CHECK_OK(pthread_join(destruction.thread, NULL));

	CHECK_OK(ibv_destroy_cq(flush_into_cq(base, 1, base->channel->fd)));
	EXPECT_NO_CQ_EVENT(base->channel);
}
