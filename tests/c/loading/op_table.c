/*
 * Calls verbs from end to end of libibverbs' private table of ops. Releases insert slots in the
 * middle of it, so a slot out of place shows here as a refusal, a wrong answer or a crash.
 */
#include <fcntl.h>

#include "support/test.h"

static void check_queries(struct ibv_context *context)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	struct ibv_device_attr_ex device;
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_device_ex(context, NULL, &device));
	CHECK_EQ(device.orig_attr.node_guid, ibv_get_device_guid(context->device));
	CHECK_NE(device.completion_timestamp_mask, 0);
	CHECK_OK(ibv_query_port(context, PORT, &port));
	CHECK_EQ(port.state, IBV_PORT_ACTIVE);
	CHECK_OK(ibv_query_rt_values_ex(context, &values));
	CHECK(values.raw_clock.tv_sec || values.raw_clock.tv_nsec);
}

static void check_memory(struct ibv_pd *pd)
{
	struct ibv_alloc_dm_attr dm_attr = { .length = 64 };
	struct ibv_dm *dm = MUST(ibv_alloc_dm(pd->context, &dm_attr));
	struct buffer buffer = buffer_create(pd, KIB, 0, 0);

	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_dm_mr(pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED))));
	CHECK_OK(ibv_free_dm(dm));
	CHECK_OK(ibv_dereg_mr(MUST(ibv_alloc_null_mr(pd))));
	CHECK_OK(ibv_dealloc_mw(MUST(ibv_alloc_mw(pd, IBV_MW_TYPE_1))));
	CHECK_OK(ibv_rereg_mr(buffer.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ACCESS_ALL));
	buffer_destroy(&buffer);
}

static void check_domains(struct ibv_pd *pd)
{
	struct ibv_td_init_attr td_attr = { 0 };
	struct ibv_td *td = MUST(ibv_alloc_td(pd->context, &td_attr));
	struct ibv_parent_domain_init_attr parent_attr = { .pd = pd, .td = td };
	struct ibv_xrcd_init_attr xrcd_attr = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = -1,
		.oflags = O_CREAT,
	};

	CHECK_OK(ibv_dealloc_pd(MUST(ibv_alloc_parent_domain(pd->context, &parent_attr))));
	CHECK_OK(ibv_dealloc_td(td));
	CHECK_OK(ibv_close_xrcd(MUST(ibv_open_xrcd(pd->context, &xrcd_attr))));
}

static void check_queues(struct endpoint *ep)
{
	struct ibv_srq_init_attr srq_init = { .attr = { .max_wr = 8, .max_sge = 1 } };
	struct ibv_srq *srq = MUST(ibv_create_srq(ep->pd, &srq_init));
	struct ibv_srq_attr srq_attr = { .srq_limit = 3 }, seen;
	struct ibv_wq_init_attr wq_attr = { .max_wr = 1, .pd = ep->pd, .cq = ep->recv_cq };

	CHECK_OK(ibv_modify_srq(srq, &srq_attr, IBV_SRQ_LIMIT));
	CHECK_OK(ibv_query_srq(srq, &seen));
	CHECK_EQ(seen.srq_limit, 3);
	CHECK_OK(ibv_destroy_srq(srq));
	CHECK_OK(ibv_resize_cq(ep->send_cq, 1000));
	CHECK_GE(ep->send_cq->cqe, 1000);
	CHECK_REFUSED(ibv_create_wq(ep->context, &wq_attr), EOPNOTSUPP);
}

TEST_EACH_API(every_op_is_in_its_slot)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));
	union ibv_gid group = { .raw = { 0xff, 0x0e, [15] = 1 } };

	check_queries(ep->context);
	check_memory(ep->pd);
	check_domains(ep->pd);
	check_queues(ep);
	CHECK_OK(ibv_attach_mcast(ep->qp, &group, 0));
	CHECK_OK(ibv_detach_mcast(ep->qp, &group, 0));
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_RTS);
	endpoint_close(ep);
}
