/* What each direct verb answers, to good arguments and to bad ones. */
#include <infiniband/softhcadv.h>

#include "support/pages.h"
#include "support/remote.h"

#define MAX_NOTIFY_SIZE (16 * MIB)
#define SEMANTICS_SIZE sizeof(struct softhcadv_qp_semantics)

static struct softhcadv_context query_device(struct ibv_context *context, uint64_t comp_mask)
{
	struct softhcadv_context attrs = { .comp_mask = comp_mask };

	CHECK_OK(softhcadv_query_device(context, &attrs));
	return attrs;
}

static struct ibv_cq_ex *create_dv_cq(struct ibv_context *context,
				      struct softhcadv_cq_init_attr *dv_attr)
{
	return softhcadv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 4 }, dv_attr);
}

#define NOTIFY_ATTR(...)                                                                         \
	(&(struct softhcadv_cq_init_attr){ .comp_mask = SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS, \
					   .create_flags = SOFTHCADV_CQ_CREATE_ENABLE_NOTIFY,     \
					   __VA_ARGS__ })

static uint16_t register_notify_page(struct ibv_context *context)
{
	uint16_t index;

	CHECK_OK(softhcadv_reg_notify(context, map_pages(NULL, PAGE), PAGE, &index));
	return index;
}

TEST(device_describes_itself)
{
	struct ibv_context *context = open_device();
	struct softhcadv_context attrs = query_device(context, 0);

	CHECK(softhcadv_is_supported(context->device));
	CHECK_EQ(attrs.comp_mask, 0);
	CHECK_EQ(attrs.max_notify_size, 0);
	CHECK(attrs.flags & SOFTHCADV_CONTEXT_FLAGS_WRITE_NOTIFY);

	attrs = query_device(context, UINT64_MAX);
	CHECK_EQ(attrs.comp_mask, SOFTHCADV_CONTEXT_MASK_NOTIFY);
	CHECK_EQ(attrs.max_notify_size, MAX_NOTIFY_SIZE);
	CHECK_GE(attrs.max_notify_regions, 1);
	CHECK_EQ(softhcadv_query_device(context, NULL), EINVAL);
}

TEST(adoption_flag_is_truthful, mapped, copied)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	bool claimed = query_device(ep->context, 0).flags & SOFTHCADV_CONTEXT_FLAGS_ADOPTION;

	CHECK_EQ(claimed, is_adopted(ep->buffer.data));
}

TEST(other_vendors_are_refused)
{
	/* Blank, with room for the private parts that libibverbs keeps around both. */
	struct ibv_device *device = MUST(calloc(1, PAGE));
	struct ibv_context *context = (void *)(map_pages(NULL, 2 * PAGE) + PAGE);
	struct softhcadv_qp_semantics semantics;
	uint16_t index;

	context->device = device;
	CHECK(!softhcadv_is_supported(device));
	CHECK_EQ(softhcadv_query_device(context, &(struct softhcadv_context){}), EOPNOTSUPP);
	CHECK_EQ(softhcadv_query_qp_semantics(context, IBV_QPT_RC, PORT, 0, &semantics,
					      SEMANTICS_SIZE), EOPNOTSUPP);
	CHECK_EQ(softhcadv_reg_notify(context, map_pages(NULL, PAGE), PAGE, &index), EOPNOTSUPP);
	CHECK_EQ(softhcadv_dereg_notify(context, 0), EOPNOTSUPP);
	CHECK_REFUSED(create_dv_cq(context, NOTIFY_ATTR()), EOPNOTSUPP);
	CHECK_REFUSED(softhcadv_alloc(context, PAGE), EOPNOTSUPP);
	CHECK_EQ(softhcadv_free(context, device), EOPNOTSUPP);
}

TEST(semantics_of_each_type)
{
	static const struct {
		enum ibv_qp_type type;
		uint32_t order;
		bool raw, waw;
	} types[] = {
		{ IBV_QPT_RC, 0x17dbb, true, true },
		{ IBV_QPT_XRC_SEND, 0x17dbb, true, true },
		{ IBV_QPT_XRC_RECV, 0x17dbb, true, true },
		{ IBV_QPT_UC, 0x11c80, false, true },
		{ IBV_QPT_UD, 0, false, false },
	};
	struct ibv_context *context = open_device();
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_port(context, PORT, &port));
	FOR_EACH(want, types) {
		struct {
			struct softhcadv_qp_semantics known;
			uint8_t tail[16], beyond[16];
		} answer;
		struct softhcadv_qp_semantics *got = memset(&answer, BLANK, sizeof(answer));

		note("type %d", want->type);
		CHECK_OK(softhcadv_query_qp_semantics(context, want->type, PORT, 0, got,
						      sizeof(answer) - sizeof(answer.beyond)));
		CHECK_EQ(got->comp_mask, 2 * SOFTHCADV_QP_SEMANTICS_MASK_USAGE - 1);
		CHECK_EQ(got->msg_order, want->order);
		CHECK_EQ(got->max_rdma_raw_size, want->raw ? port.max_msg_sz : 0);
		CHECK_EQ(got->max_rdma_war_size, 0);
		CHECK_EQ(got->max_rdma_waw_size, want->waw ? port.max_msg_sz : 0);
		CHECK_EQ(got->max_pdu, 128 << port.active_mtu);
		CHECK_EQ(got->usage_flags, SOFTHCADV_QP_USAGE_IMM_DATA_RQ);
		CHECK_EQ(got->imm_data_size, 32);
		CHECK_FILLED(&got->imm_data_size + 1, 3, 0);
		CHECK_FILLED(answer.tail, sizeof(answer.tail), 0);
		CHECK_BLANK(answer.beyond, sizeof(answer.beyond));
	}
}

TEST(semantics_refuses_bad_arguments)
{
	static const struct {
		int type;
		uint8_t port, gid_index;
		size_t length;
		int error;
	} calls[] = {
		{ IBV_QPT_RAW_PACKET, PORT, 0, SEMANTICS_SIZE, EOPNOTSUPP },
		{ IBV_QPT_DRIVER, PORT, 0, SEMANTICS_SIZE, EOPNOTSUPP },
		{ 0, PORT, 0, SEMANTICS_SIZE, EINVAL },
		{ SOFTHCADV_QPT_RU + 1, PORT, 0, SEMANTICS_SIZE, EINVAL },
		{ IBV_QPT_RC, 0, 0, SEMANTICS_SIZE, EINVAL },
		{ IBV_QPT_RC, PORT + 1, 0, SEMANTICS_SIZE, EINVAL },
		{ IBV_QPT_RC, PORT, UINT8_MAX, SEMANTICS_SIZE, EINVAL },
		{ IBV_QPT_RC, PORT, 0, SEMANTICS_SIZE - 1, EINVAL },
	};
	struct ibv_context *context = open_device();
	struct softhcadv_qp_semantics semantics;

	memset(&semantics, BLANK, SEMANTICS_SIZE);
	FOR_EACH(call, calls) {
		note("call %td", call - calls);
		CHECK_EQ(softhcadv_query_qp_semantics(context, call->type, call->port,
						      call->gid_index, &semantics, call->length),
			 call->error);
		CHECK_BLANK(&semantics, SEMANTICS_SIZE);
	}
	CHECK_EQ(softhcadv_query_qp_semantics(context, IBV_QPT_RC, PORT, 0, NULL, SEMANTICS_SIZE),
		 EINVAL);
}

TEST(notify_region_refuses_bad_arguments)
{
	struct ibv_context *context = open_device();
	uint8_t *base = map_pages(NULL, 2 * MAX_NOTIFY_SIZE);
	uint16_t index;

	CHECK_EQ(softhcadv_reg_notify(context, base, 0, &index), EINVAL);
	CHECK_EQ(softhcadv_reg_notify(context, base, MAX_NOTIFY_SIZE + 1, &index), EINVAL);
	CHECK_EQ(softhcadv_reg_notify(context, base + 32, 64, &index), EINVAL);
	CHECK_EQ(softhcadv_reg_notify(context, NULL, 64, &index), EINVAL);
	CHECK_EQ(softhcadv_reg_notify(context, base, 64, NULL), EINVAL);

	CHECK_OK(softhcadv_reg_notify(context, base + 64, 1, &index));
	CHECK_OK(softhcadv_reg_notify(context, base, MAX_NOTIFY_SIZE, &index));
	CHECK_OK(softhcadv_dereg_notify(context, index));
	CHECK_EQ(softhcadv_dereg_notify(context, index), EINVAL);
	CHECK_EQ(softhcadv_dereg_notify(context, UINT16_MAX), EINVAL);

	CHECK_OK(mprotect(base + MAX_NOTIFY_SIZE, PAGE, PROT_READ));
	CHECK_EQ(softhcadv_reg_notify(context, base + MAX_NOTIFY_SIZE, 64, &index), EFAULT);
}

TEST(notify_table_can_be_filled)
{
	struct ibv_context *context = open_device();
	uint32_t limit = query_device(context, SOFTHCADV_CONTEXT_MASK_NOTIFY).max_notify_regions;
	uint8_t *base = map_pages(NULL, PAGE);
	uint16_t index, extra;

	for (uint32_t i = 0; i < limit; i++)
		CHECK_OK(softhcadv_reg_notify(context, base, 64, &index));
	CHECK_EQ(softhcadv_reg_notify(context, base, 64, &extra), ENOMEM);
	CHECK_OK(softhcadv_dereg_notify(context, index));
	CHECK_OK(softhcadv_reg_notify(context, base, 64, &extra));
}

TEST(notify_region_is_busy_while_a_cq_uses_it)
{
	struct ibv_context *context = open_device();
	uint16_t index = register_notify_page(context);
	struct ibv_cq_ex *cqs[2];

	FOR_EACH(cq, cqs)
		*cq = MUST(create_dv_cq(context, NOTIFY_ATTR(.notify_idx = index)));
	FOR_EACH(cq, cqs) {
		CHECK_EQ(softhcadv_dereg_notify(context, index), EBUSY);
		CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(*cq)));
	}
	CHECK_OK(softhcadv_dereg_notify(context, index));
}

TEST(create_cq_refuses_bad_arguments)
{
	const uint64_t poe = SOFTHCADV_CQ_CREATE_ENABLE_POE_MODE;
	const uint64_t notify = SOFTHCADV_CQ_CREATE_ENABLE_NOTIFY;
	struct ibv_context *context = open_device();
	uint16_t index = register_notify_page(context);
	const struct {
		struct softhcadv_cq_init_attr *attr;
		int error;
	} calls[] = {
		{ NOTIFY_ATTR(.notify_idx = index, .notify_mode = SOFTHCADV_CQ_NOTIFY_MODE_GUARD),
		  EINVAL },
		{ NOTIFY_ATTR(.notify_idx = index, .notify_mode = UINT8_MAX), EINVAL },
		{ NOTIFY_ATTR(.notify_idx = index + 1), EINVAL },
		{ NOTIFY_ATTR(.notify_idx = index, .reserved = 1), EINVAL },
		{ NOTIFY_ATTR(.notify_idx = index, .create_flags = poe | notify), EINVAL },
		{ NOTIFY_ATTR(.create_flags = poe), EOPNOTSUPP },
		{ NOTIFY_ATTR(.create_flags = notify << 1), EOPNOTSUPP },
		{ NOTIFY_ATTR(.comp_mask = SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS << 1), EINVAL },
	};

	FOR_EACH(call, calls) {
		note("call %td", call - calls);
		errno = 0;
		CHECK(!create_dv_cq(context, call->attr));
		CHECK_EQ(errno, call->error);
	}
	CHECK_REFUSED(softhcadv_create_cq_ex(context, NULL, NOTIFY_ATTR(.notify_idx = index)),
		      EINVAL);
	CHECK_REFUSED(softhcadv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 0 },
					     NOTIFY_ATTR(.notify_idx = index)), EINVAL);

	/* Neither these plain CQs nor the failures hold on to the region. */
	MUST(create_dv_cq(context, NULL));
	MUST(create_dv_cq(context, NOTIFY_ATTR(.notify_idx = index, .comp_mask = 0)));
	CHECK_OK(softhcadv_dereg_notify(context, index));
}

TEST(allocated_memory_is_mapped_despite_threads, each_mode)
{
	struct endpoint *ep = with_remote(OPTIONS());
	size_t size = 3 * PAGE + 100;
	struct ibv_mr *whole, *part;
	uint8_t *memory;

	start_idle_thread();
	memory = MUST(softhcadv_alloc(ep->context, size));
	CHECK_EQ((uintptr_t)memory % PAGE, 0);
	CHECK_FILLED(memory, size, 0);
	whole = register_memory(ep, memory, size);
	part = register_memory(ep, memory + 7, 50);

	remote_call(ep, forbid_copies, NULL);
	CHECK_CARRIES_DATA(ep, whole);
	CHECK_CARRIES_DATA(ep, part);
	CHECK_OK(ibv_dereg_mr(whole));
	CHECK_EQ(softhcadv_free(ep->context, memory), EBUSY);
	CHECK_OK(ibv_dereg_mr(part));

	whole = register_memory(ep, memory, size);
	CHECK_CARRIES_DATA(ep, whole);
}

TEST(alloc_and_free_refuse_bad_arguments)
{
	struct ibv_context *context = open_device();
	uint8_t *memory = MUST(softhcadv_alloc(context, 2 * PAGE));

	CHECK_REFUSED(softhcadv_alloc(context, 0), EINVAL);
	CHECK_REFUSED(softhcadv_alloc(context, SIZE_MAX), ENOMEM);
	CHECK_EQ(softhcadv_free(context, memory + PAGE), EINVAL);
	CHECK_EQ(softhcadv_free(context, map_pages(NULL, PAGE)), EINVAL);
	CHECK_OK(softhcadv_free(context, memory));
	CHECK_EQ(count_adopted(memory, 2 * PAGE), 0);
	CHECK_EQ(softhcadv_free(context, memory), EINVAL);
}
