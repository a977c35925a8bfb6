/* Making and destroying objects: what is refused, and with which errno. */
#include <sys/mman.h>

#include "support/test.h"

MODES(once, virtio);

static uint8_t *map_pages(size_t count)
{
	size_t size = count * getpagesize();
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(pages != MAP_FAILED);
	return pages;
}

TEST_EACH_API(objects_in_use_are_busy, each_mode, virtio)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true));

	CHECK_EQ(ibv_destroy_cq(ep->send_cq), EBUSY);
	CHECK_EQ(ibv_destroy_cq(ep->recv_cq), EBUSY);
	CHECK_EQ(ibv_destroy_comp_channel(ep->channel), EBUSY);
	CHECK_EQ(ibv_dealloc_pd(ep->pd), EBUSY);

	/* The refusals did no harm. */
	CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
	post_recv(ep, 1, 0, KIB);
	post_op(ep, IBV_WR_SEND, 2, KIB, 8);
	EXPECT_CQ_EVENT(ep->recv_cq);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	EXPECT_SUCCESS(ep->send_cq, 2);
	peer_sync(ep->peer);
	endpoint_close(ep);
}

TEST(each_kind_of_object_holds_its_pd)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_ah_attr path;
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	struct ibv_qp *qp;

	ep->remote = endpoint_address(ep);
	path = path_to_remote(ep);
	ep->pd = MUST(ibv_alloc_pd(ep->context));

	mr = MUST(ibv_reg_mr(ep->pd, ep->buffer.data, 1, 0));
	CHECK_EQ(ibv_dealloc_pd(ep->pd), EBUSY);
	CHECK_OK(ibv_dereg_mr(mr));
	ah = MUST(ibv_create_ah(ep->pd, &path));
	CHECK_EQ(ibv_dealloc_pd(ep->pd), EBUSY);
	CHECK_OK(ibv_destroy_ah(ah));
	qp = create_qp(ep);
	CHECK_EQ(ibv_dealloc_pd(ep->pd), EBUSY);
	CHECK_OK(ibv_destroy_qp(qp));
	CHECK_OK(ibv_dealloc_pd(ep->pd));
}

TEST(registration_needs_accessible_memory, each_mode)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));
	size_t page = getpagesize();
	uint8_t *pages = map_pages(3);

	CHECK_OK(mprotect(pages + page, page, PROT_READ));
	CHECK_REFUSED(ibv_reg_mr(pd, pages, 3 * page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	CHECK_REFUSED(ibv_reg_mr(pd, pages + page, 1, ACCESS_ALL), EFAULT);
	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pd, pages, 3 * page, IBV_ACCESS_REMOTE_READ))));

	CHECK_OK(mprotect(pages + page, page, PROT_NONE));
	CHECK_REFUSED(ibv_reg_mr(pd, pages, 3 * page, 0), EFAULT);

	CHECK_OK(munmap(pages + page, page));
	CHECK_REFUSED(ibv_reg_mr(pd, pages, 3 * page, 0), EFAULT);
	CHECK_REFUSED(ibv_reg_mr(pd, pages, page + 1, ACCESS_ALL), EFAULT);
	CHECK_REFUSED(ibv_reg_mr(pd, NULL, page, 0), EFAULT);
	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pd, pages, page, ACCESS_ALL))));
	CHECK_OK(ibv_dealloc_pd(pd));
}

TEST(registration_checks_its_arguments)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));
	uint8_t *page = map_pages(1);

	CHECK_REFUSED(ibv_reg_mr(pd, page, 8, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	CHECK_REFUSED(ibv_reg_mr(pd, page, 8, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
	CHECK_REFUSED(ibv_reg_mr(pd, page, 8, 1 << 15), EINVAL);
	CHECK_REFUSED(ibv_reg_mr(pd, page, SIZE_MAX - 7, 0), EINVAL);
	MUST(ibv_reg_mr(pd, page, 8, ACCESS_ALL | IBV_ACCESS_RELAXED_ORDERING));
}

TEST_EACH_API(read_only_memory_can_be_sent_and_read, each_mode)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	size_t size = 3 * getpagesize();
	uint8_t *pages = map_pages(3);
	struct buffer constant = { .data = pages, .size = size };
	struct ibv_send_wr wr;
	struct ibv_sge sge;

	fill_pattern(pages, size, ep->initiator);
	CHECK_OK(mprotect(pages, size, PROT_READ));
	constant.mr = MUST(ibv_reg_mr(ep->pd, pages, size, IBV_ACCESS_REMOTE_READ));
	ep->remote.addr = peer_swap(ep->peer, (uintptr_t)pages);
	ep->remote.rkey = peer_swap(ep->peer, constant.mr->rkey);
	post_op(ep, IBV_WR_RDMA_READ, 1, 0, size);
	EXPECT_SUCCESS(ep->send_cq, 1);
	CHECK_PATTERN(ep->buffer.data, size, !ep->initiator);

	memset(ep->buffer.data, BLANK, size);
	post_recv(ep, 2, 0, size);
	sge = buffer_sge(&constant, 0, size);
	wr = make_wr(ep, IBV_WR_SEND, 3, &sge, 0);
	CHECK_OK(post_wr(ep->qp, &wr));
	EXPECT_SUCCESS(ep->recv_cq, 2);
	CHECK_PATTERN(ep->buffer.data, size, !ep->initiator);
}

#define CHECK_QP_REFUSED(ep, field, value, error)                              \
	do {                                                                   \
		struct ibv_qp_init_attr_ex attr = qp_init_attr(ep);            \
		attr.field = value;                                            \
		CHECK_REFUSED(ibv_create_qp_ex((ep)->context, &attr), error);  \
	} while (0)

TEST_EACH_API(bad_qp_attributes_are_refused)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_device_attr device;

	CHECK_OK(ibv_query_device(ep->context, &device));
	CHECK_QP_REFUSED(ep, cap.max_send_wr, device.max_qp_wr + 1, EINVAL);
	CHECK_QP_REFUSED(ep, cap.max_recv_wr, device.max_qp_wr + 1, EINVAL);
	CHECK_QP_REFUSED(ep, cap.max_send_sge, device.max_sge + 1, EINVAL);
	CHECK_QP_REFUSED(ep, cap.max_recv_sge, device.max_sge + 1, EINVAL);
	CHECK_QP_REFUSED(ep, cap.max_inline_data, UINT32_MAX, EINVAL);
	CHECK_QP_REFUSED(ep, send_cq, NULL, EINVAL);
	CHECK_QP_REFUSED(ep, recv_cq, NULL, EINVAL);
	CHECK_QP_REFUSED(ep, qp_type, IBV_QPT_RAW_PACKET, EOPNOTSUPP);
	/* No refusal has kept a hold on the PD or a CQ. */
	endpoint_close(ep);
}

TEST(address_without_grh_needs_the_lid)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.no_grh = true));
	struct ibv_ah_attr path;

	ep->remote = endpoint_address(ep);
	CHECK_NE(ep->remote.lid, 0);
	path = path_to_remote(ep);
	CHECK_OK(ibv_destroy_ah(MUST(ibv_create_ah(ep->pd, &path))));
	path.dlid++;
	CHECK_REFUSED(ibv_create_ah(ep->pd, &path), EINVAL);
}

TEST(there_is_one_port)
{
	struct ibv_context *context = open_device();
	struct ibv_port_attr port;

	CHECK_EQ(ibv_query_port(context, 0, &port), EINVAL);
	CHECK_EQ(ibv_query_port(context, 2, &port), EINVAL);
	CHECK_OK(ibv_query_port(context, PORT, &port));
	CHECK_EQ(port.state, IBV_PORT_ACTIVE);
	CHECK_EQ(port.active_mtu, IBV_MTU_4096);
}
