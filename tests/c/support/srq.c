/* Makes SRQs, XRC domains and the QPs that receive through them. */
#include <fcntl.h>

#include "srq.h"

static struct ibv_srq_attr srq_size(const struct endpoint *ep)
{
	return (struct ibv_srq_attr){ .max_wr = ep->options.depth, .max_sge = ep->options.max_sge };
}

struct ibv_srq *create_srq(const struct endpoint *ep)
{
	return MUST(ibv_create_srq(ep->pd, &(struct ibv_srq_init_attr){ .attr = srq_size(ep) }));
}

struct ibv_srq *create_xrc_srq(const struct endpoint *ep, struct ibv_xrcd *xrcd)
{
	struct ibv_srq_init_attr_ex attr = {
		.attr = srq_size(ep),
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
			     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC,
		.pd = ep->pd,
		.xrcd = xrcd,
		.cq = ep->recv_cq,
	};

	return MUST(ibv_create_srq_ex(ep->context, &attr));
}

uint32_t srq_number(struct ibv_srq *srq)
{
	uint32_t number;

	CHECK_OK(ibv_get_srq_num(srq, &number));
	return number;
}

struct ibv_xrcd *open_domain(struct ibv_context *context, const char *path, int oflags)
{
	struct ibv_xrcd_init_attr attr = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = path ? open(path, O_RDONLY | O_CREAT, 0600) : -1,
		.oflags = oflags,
	};
	struct ibv_xrcd *xrcd = ibv_open_xrcd(context, &attr);

	if (path)
		CHECK_OK(close(attr.fd));
	return xrcd;
}

struct endpoint *endpoint_with(const struct endpoint *ep, struct ibv_qp_init_attr_ex *attr)
{
	struct endpoint *copy = MUST(malloc(sizeof(*copy)));

	*copy = *ep;
	copy->ah = NULL;
	copy->qp = MUST(ibv_create_qp_ex(ep->context, attr));
	return copy;
}

struct endpoint *endpoint_on_srq(const struct endpoint *ep, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr_ex attr = qp_init_attr(ep);

	attr.srq = srq;
	return endpoint_with(ep, &attr);
}

struct endpoint *endpoint_in_domain(const struct endpoint *ep, struct ibv_xrcd *xrcd)
{
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_XRC_RECV,
		.comp_mask = IBV_QP_INIT_ATTR_XRCD,
		.xrcd = xrcd,
	};

	return endpoint_with(ep, &attr);
}

int post_srq_recv(const struct endpoint *ep, struct ibv_srq *srq, uint64_t wr_id, size_t offset,
		  size_t length)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, offset, length);
	struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 }, *refused = NULL;
	int error = ibv_post_srq_recv(srq, &wr, &refused);

	CHECK(!error || refused == &wr);
	return error;
}
