/* Each reported size can be used to the full, costs memory only as it is, and is enforced. */
#include <sys/resource.h>

#include "support/remote.h"
#include "support/srq.h"

#define MAX_INLINE 512

static struct ibv_device_attr limits(void)
{
	struct ibv_context *context = open_device();
	struct ibv_device_attr attr;

	CHECK_OK(ibv_query_device(context, &attr));
	CHECK_OK(ibv_close_device(context));
	return attr;
}

TEST(limits_are_at_least_those_promised)
{
	struct ibv_device_attr attr = limits();

	CHECK_GE(attr.max_cqe, 4000000);
	CHECK_GE(attr.max_qp_wr, 32768);
	CHECK_GE(attr.max_srq_wr, 32768);
	CHECK_GE(attr.max_sge, 30);
	CHECK_GE(attr.max_qp_rd_atom, 16);
	CHECK_GE(attr.max_qp_init_rd_atom, 16);
	CHECK_GE(open_device()->num_comp_vectors, sysconf(_SC_NPROCESSORS_ONLN));
}

TEST(one_more_is_refused)
{
	struct ibv_device_attr max = limits();
	struct endpoint *ep = endpoint_open(
		OPTIONS(.depth = max.max_qp_wr, .max_sge = max.max_sge, .max_inline = MAX_INLINE));
	struct ibv_qp_init_attr_ex qp = qp_init_attr(ep);
	struct ibv_srq_init_attr srq = { .attr = { max.max_srq_wr, max.max_srq_sge } };
	int vectors = ep->context->num_comp_vectors;
	uint32_t *qp_caps[] = {
		&qp.cap.max_send_wr, &qp.cap.max_recv_wr, &qp.cap.max_send_sge,
		&qp.cap.max_recv_sge, &qp.cap.max_inline_data,
	};
	uint32_t *srq_caps[] = { &srq.attr.max_wr, &srq.attr.max_sge };

	FOR_EACH(cap, qp_caps) {
		++**cap;
		CHECK_REFUSED(ibv_create_qp_ex(ep->context, &qp), EINVAL);
		--**cap;
	}
	FOR_EACH(cap, srq_caps) {
		++**cap;
		CHECK_REFUSED(ibv_create_srq(ep->pd, &srq), EINVAL);
		--**cap;
	}
	MUST(ibv_create_cq(ep->context, 1, NULL, NULL, vectors - 1));
	CHECK_REFUSED(ibv_create_cq(ep->context, 1, NULL, NULL, vectors), EINVAL);
	CHECK_REFUSED(ibv_create_cq(ep->context, max.max_cqe + 1, NULL, NULL, 0), EINVAL);
	CHECK_EQ(ibv_resize_cq(ep->send_cq, max.max_cqe + 1), EINVAL);
}

TEST(outstanding_reads, once, virtio)
{
	static const enum ibv_qp_state states[] = { IBV_QPS_RTR, IBV_QPS_RTS };
	struct ibv_device_attr max = limits();
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_qp_attr attr;

	ep->remote = endpoint_address(ep);
	move_qp(ep, IBV_QPS_INIT);
	FOR_EACH(state, states) {
		int mask = qp_attr_for(ep, *state, &attr);

		attr.max_dest_rd_atomic = max.max_qp_rd_atom + 1;
		attr.max_rd_atomic = max.max_qp_init_rd_atom + 1;
		CHECK_EQ(ibv_modify_qp(ep->qp, &attr, mask), EINVAL);
		attr.max_dest_rd_atomic--;
		attr.max_rd_atomic--;
		CHECK_OK(ibv_modify_qp(ep->qp, &attr, mask));
	}
}

static size_t peak_memory(void)
{
	struct rusage usage;

	CHECK_OK(getrusage(RUSAGE_SELF, &usage));
	return usage.ru_maxrss * KIB;
}

TEST(largest_queues_cost_little_until_used)
{
	struct ibv_device_attr max = limits();
	struct endpoint *ep = with_remote(OPTIONS());
	size_t before = peak_memory();

	ep->options.depth = max.max_qp_wr;
	ep->options.max_sge = max.max_sge;
	ep->options.max_inline = MAX_INLINE;
	ep->send_cq = ep->recv_cq = create_cq(ep, max.max_cqe);
	create_srq(ep);
	ep->qp = create_qp(ep);
	remote_connect(ep, ep->peer);
	post_recv(ep, 1, 0, 8);
	REMOTE_SENDS(ep, 8, 1);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	CHECK_LE(peak_memory() - before, 8 * MIB);
}

static int post_empty_send(struct endpoint *ep, uint64_t id)
{
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, id, NULL, 0);

	return post_wr(ep->qp, &wr);
}

/* The sender's queue is full before the receiver has posted anything. */
static void fill_queues(bool shared)
{
	struct peer *peer = peer_fork();
	int depth = shared ? limits().max_srq_wr : limits().max_qp_wr;
	struct endpoint *base = endpoint_open(OPTIONS(.depth = depth));
	struct ibv_srq *srq = shared ? create_srq(base) : NULL;
	struct endpoint *ep = endpoint_on_srq(base, srq);

	endpoint_connect(ep, peer);
	for (int id = 0; ep->initiator && id <= depth; id++)
		CHECK_EQ(post_empty_send(ep, id), id < depth ? 0 : ENOMEM);
	peer_sync(peer);
	for (int id = 0; !ep->initiator && id <= depth; id++)
		CHECK_EQ(srq ? post_srq_recv(ep, srq, id, 0, 0) :
			       post_recv_list(ep->qp, id, NULL, 0),
			 id < depth ? 0 : ENOMEM);
	for (int id = 0; id < depth; id++)
		EXPECT_SUCCESS(ep->initiator ? ep->send_cq : ep->recv_cq, id);
}

TEST_EACH_API(deepest_queues, each_mode)
{
	fill_queues(false);
}

TEST(deepest_srq, each_mode)
{
	fill_queues(true);
}

/* Flushed receives are the quickest completions to make, and need no peer. */
TEST(deepest_cq)
{
	struct ibv_device_attr max = limits();
	struct endpoint *ep = endpoint_open(OPTIONS(.depth = max.max_qp_wr, .max_sge = 1));

	ep->recv_cq = create_cq(ep, max.max_cqe);
	for (int id = 0; id < max.max_cqe; id++) {
		if (id % max.max_qp_wr == 0) {
			ep->qp = create_qp(ep);
			move_qp(ep, IBV_QPS_INIT);
			move_qp(ep, IBV_QPS_ERR);
		}
		CHECK_OK(post_recv_list(ep->qp, 0, NULL, 0));
	}
	EXPECT_NO_ASYNC_EVENT(ep->context);
	for (int id = 0; id < max.max_cqe; id++)
		EXPECT_WC(ep->recv_cq, 0, IBV_WC_WR_FLUSH_ERR);
	EXPECT_NO_WC(ep->recv_cq);
}

TEST_EACH_API(widest_requests, each_mode, virtio)
{
	const int width = limits().max_sge, piece = 100;
	struct endpoint *ep = connect_pair(OPTIONS(.max_sge = width, .max_inline = MAX_INLINE));
	struct ibv_sge sges[width + 1], whole = buffer_sge(&ep->buffer, 0, MAX_INLINE + 1);
	struct ibv_send_wr wide = make_wr(ep, IBV_WR_SEND, 1, sges, 0);
	struct ibv_send_wr inlined = make_wr(ep, IBV_WR_SEND, 2, &whole, 0);

	/* Backwards on both sides, so that no two pieces can be merged. */
	for (int i = 0; i <= width; i++)
		sges[i] = buffer_sge(&ep->buffer, (2 * width - 1 - i) % width * piece, piece);
	if (!ep->initiator) {
		CHECK_EQ(post_recv_list(ep->qp, 1, sges, width + 1), EINVAL);
		CHECK_OK(post_recv_list(ep->qp, 1, sges, width));
		EXPECT_SUCCESS(ep->recv_cq, 1);
		CHECK_ONLY_PATTERN(&ep->buffer, 0, width * piece, 1);
		post_recv(ep, 2, 32 * KIB, KIB);
		CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, 2).byte_len, MAX_INLINE);
		CHECK_PATTERN(ep->buffer.data + 32 * KIB, MAX_INLINE, 1);
		return;
	}
	fill_pattern(ep->buffer.data, width * piece, 1);
	wide.num_sge = width + 1;
	CHECK_EQ(post_wr(ep->qp, &wide), EINVAL);
	wide.num_sge = width;
	CHECK_OK(post_wr(ep->qp, &wide));
	inlined.send_flags |= IBV_SEND_INLINE;
	CHECK_EQ(post_wr(ep->qp, &inlined), EINVAL);
	whole.length = MAX_INLINE;
	CHECK_OK(post_wr(ep->qp, &inlined));
	EXPECT_SUCCESS(ep->send_cq, 1);
	EXPECT_SUCCESS(ep->send_cq, 2);
}
