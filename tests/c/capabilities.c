/* What the device offers is advertised, and what it does not is refused with EOPNOTSUPP. */
#include "support/test.h"

static struct ibv_device_attr_ex query_device(struct ibv_context *context)
{
	struct ibv_device_attr_ex attr;

	CHECK_OK(ibv_query_device_ex(context, NULL, &attr));
	return attr;
}

#define CHECK_ALL_SET(value, bits) CHECK_EQ((value) & (bits), bits)

TEST(offers_are_advertised)
{
	const uint32_t messages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV;
	const uint32_t one_sided = IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ |
				   IBV_ODP_SUPPORT_ATOMIC;
	struct ibv_context *context = open_device();
	struct ibv_device_attr_ex attr = query_device(context);
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_port(context, PORT, &port));
	CHECK_ALL_SET(port.port_cap_flags, IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS);
	CHECK_ALL_SET(attr.orig_attr.device_cap_flags,
		      IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_XRC |
		      IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_WINDOW |
		      IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_PORT_ACTIVE_EVENT);
	CHECK_ALL_SET(attr.odp_caps.general_caps, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
	CHECK_ALL_SET(attr.odp_caps.per_transport_caps.rc_odp_caps, messages | one_sided);
	CHECK_ALL_SET(attr.odp_caps.per_transport_caps.ud_odp_caps, messages);
	CHECK_ALL_SET(attr.xrc_odp_caps, IBV_ODP_SUPPORT_SRQ_RECV | one_sided);
	CHECK_NE(attr.orig_attr.atomic_cap, IBV_ATOMIC_NONE);
}

TEST(the_rest_is_not_advertised)
{
	struct ibv_device_attr_ex attr = query_device(open_device());

	CHECK_EQ(attr.device_cap_flags_ex &
		 (IBV_DEVICE_RESIZE_MAX_WR | IBV_DEVICE_RAW_MULTI | IBV_DEVICE_AUTO_PATH_MIG |
		  IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_UD_IP_CSUM | IBV_DEVICE_RAW_IP_CSUM |
		  IBV_DEVICE_MANAGED_FLOW_STEERING | IBV_DEVICE_RAW_SCATTER_FCS), 0);
	CHECK_EQ(attr.raw_packet_caps, 0);
	CHECK_EQ(attr.max_wq_type_rq, 0);
	CHECK_EQ(attr.tm_caps.max_num_tags, 0);
	CHECK_EQ(attr.tso_caps.supported_qpts, 0);
	CHECK_EQ(attr.rss_caps.supported_qpts, 0);
	CHECK_EQ(attr.packet_pacing_caps.supported_qpts, 0);
	CHECK_EQ(attr.cq_mod_caps.max_cq_count, 0);
}

TEST(unoffered_qps_are_refused)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	const struct ibv_qp_init_attr_ex usual = qp_init_attr(ep);
	struct ibv_qp_init_attr_ex attrs[] = { usual, usual, usual, usual, usual, usual };

	attrs[0].qp_type = IBV_QPT_RAW_PACKET;
	attrs[1].qp_type = IBV_QPT_DRIVER;
	attrs[2].comp_mask |= IBV_QP_INIT_ATTR_MAX_TSO_HEADER;
	attrs[2].max_tso_header = 64;
	attrs[3].comp_mask |= IBV_QP_INIT_ATTR_RX_HASH;
	attrs[4].comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
	attrs[4].create_flags = IBV_QP_CREATE_SCATTER_FCS;
	attrs[5].comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	attrs[5].send_ops_flags = IBV_QP_EX_WITH_TSO;
	FOR_EACH(attr, attrs) {
		note("QP %td", attr - attrs);
		CHECK_REFUSED(ibv_create_qp_ex(ep->context, attr), EOPNOTSUPP);
	}
	endpoint_close(ep);
}

TEST(unoffered_verbs_are_refused)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.type = IBV_QPT_UD));
	struct ibv_context *context = ep->context;
	struct ibv_flow_attr flow = { .size = sizeof(flow), .port = PORT };
	struct ibv_wq_init_attr wq = { .max_wr = 1, .max_sge = 1, .pd = ep->pd, .cq = ep->recv_cq };
	struct ibv_srq_init_attr_ex tag_matching = {
		.attr = { .max_wr = 1, .max_sge = 1 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ |
			     IBV_SRQ_INIT_ATTR_TM,
		.srq_type = IBV_SRQT_TM,
		.pd = ep->pd,
		.cq = ep->recv_cq,
		.tm_cap = { 1, 1 },
	};

	CHECK_REFUSED(ibv_create_flow(ep->qp, &flow), EOPNOTSUPP);
	CHECK_REFUSED(ibv_create_wq(context, &wq), EOPNOTSUPP);
	CHECK_REFUSED(ibv_create_srq_ex(context, &tag_matching), EOPNOTSUPP);
	CHECK_REFUSED(ibv_create_counters(context, &(struct ibv_counters_init_attr){}), EOPNOTSUPP);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(ep->pd, 0, 4096, 0, STDIN_FILENO, 0), EOPNOTSUPP);
	CHECK_REFUSED(ibv_import_device(dup(context->cmd_fd)), EOPNOTSUPP);
	CHECK_REFUSED(ibv_import_pd(context, ep->pd->handle), EOPNOTSUPP);
	CHECK_EQ(ibv_modify_qp_rate_limit(ep->qp, &(struct ibv_qp_rate_limit_attr){}), EOPNOTSUPP);
	CHECK_EQ(ibv_query_ece(ep->qp, &(struct ibv_ece){}), EOPNOTSUPP);
	CHECK_EQ(ibv_set_ece(ep->qp, &(struct ibv_ece){}), EOPNOTSUPP);
	endpoint_close(ep);
}
