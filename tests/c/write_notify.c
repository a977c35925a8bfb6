/* RDMA WRITE with notify: where the value lands, when, and what is refused. */
#include <infiniband/softhcadv.h>

#include "support/pages.h"
#include "support/remote.h"
#include "support/srq.h"

MODES(each_mode);

#define REGION_SIZE (8 * KIB)
#define BY_WORD SOFTHCADV_CQ_NOTIFY_MODE_4B_ALIGN

/* The remote's task takes the notify's offset and value from the seed. */
#define NOTIFY(offset, value) ((uint64_t)(offset) << 8 | (value))

static void build_notify(struct endpoint *ep, const struct request *request)
{
	struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(ep->qp));
	uint8_t value = request->seed;

	memset(ep->buffer.data, value, request->length);
	ibv_wr_start(qp);
	qp->wr_id = value;
	qp->wr_flags = IBV_SEND_SIGNALED;
	softhcadv_wr_write_notify(qp, request->rkey, request->addr, request->seed >> 8, value);
	if (request->length <= ep->options.max_inline)
		ibv_wr_set_inline_data(qp, ep->buffer.data, request->length);
	else
		ibv_wr_set_sge(qp, ep->buffer.mr->lkey, (uintptr_t)ep->buffer.data,
			       request->length);
}

/* Writes `length` copies of the value. Returns the status. */
static uint64_t write_notify(struct endpoint *ep, const struct request *request)
{
	struct ibv_wc wc;

	build_notify(ep, request);
	CHECK_OK(ibv_wr_complete(ibv_qp_to_qp_ex(ep->qp)));
	wc = WAIT_WC(ep->send_cq);
	CHECK_EQ(wc.wr_id, (uint8_t)request->seed);
	if (wc.status == IBV_WC_SUCCESS)
		CHECK_EQ(wc.opcode, IBV_WC_RDMA_WRITE);
	return wc.status;
}

static void start_notify(struct endpoint *ep, uint32_t length, uint64_t notify)
{
	remote_start(ep, write_notify, REQUEST(.addr = (uintptr_t)ep->buffer.data,
					       .rkey = ep->buffer.mr->rkey, .length = length,
					       .seed = notify));
}

static enum ibv_wc_status notify(struct endpoint *ep, uint32_t length, uint64_t notify)
{
	start_notify(ep, length, notify);
	return remote_result(ep);
}

static struct endpoint *with_builders(const struct options *options)
{
	extended_api = true;
	return with_remote(options);
}

/* Connects the remote to a new QP, whose receive CQ names a blank region. */
static struct endpoint *listen_on(const struct endpoint *plain, void *region, size_t size,
				  uint8_t mode)
{
	struct ibv_cq_init_attr_ex cq_attr = { .cqe = 4, .wc_flags = IBV_WC_STANDARD_FLAGS };
	struct softhcadv_cq_init_attr dv_attr = {
		.comp_mask = SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS,
		.create_flags = SOFTHCADV_CQ_CREATE_ENABLE_NOTIFY,
		.notify_mode = mode,
	};
	struct ibv_qp_init_attr_ex qp_attr = qp_init_attr(plain);
	struct endpoint *ep;

	memset(region, BLANK, size);
	CHECK_OK(softhcadv_reg_notify(plain->context, region, size, &dv_attr.notify_idx));
	qp_attr.recv_cq =
		ibv_cq_ex_to_cq(MUST(softhcadv_create_cq_ex(plain->context, &cq_attr, &dv_attr)));
	ep = endpoint_with(plain, &qp_attr);
	ep->recv_cq = qp_attr.recv_cq;
	remote_connect(ep, plain->peer);
	return ep;
}

/* Checks that only this word of the region has changed, and blanks it again. */
static void take_word(uint8_t *region, size_t size, size_t offset, uint8_t value)
{
	CHECK_EQ(*(uint32_t *)(region + offset), value);
	memset(region + offset, BLANK, sizeof(uint32_t));
	CHECK_BLANK(region, size);
}

TEST(each_mode_places_the_value, each_mode, ipv4, ipv6)
{
	static const struct {
		uint8_t mode;
		uint32_t alignment;
	} modes[] = {
		{ SOFTHCADV_CQ_NOTIFY_MODE_64B_ALIGN, 64 },
		{ SOFTHCADV_CQ_NOTIFY_MODE_4B_ALIGN, 4 },
		{ SOFTHCADV_CQ_NOTIFY_MODE_DDR_64B_ALIGN, 64 },
		{ SOFTHCADV_CQ_NOTIFY_MODE_DDR_4B_ALIGN, 4 },
	};
	static const uint32_t offsets[] = { 0, 3, 4, 63, 64, 71, REGION_SIZE - 1, 0xff000048 };
	struct endpoint *plain = with_builders(OPTIONS());
	uint8_t value = UINT8_MAX;

	FOR_EACH(each, modes) {
		uint8_t *region = map_pages(NULL, REGION_SIZE);
		struct endpoint *ep = listen_on(plain, region, REGION_SIZE, each->mode);

		FOR_EACH(offset, offsets) {
			note("mode %d, offset %#x", each->mode, *offset);
			CHECK_OK(notify(ep, 100, NOTIFY(*offset, ++value)));
			take_word(region, REGION_SIZE, *offset & 0xffffff & -each->alignment,
				  value);
			CHECK_FILLED(ep->buffer.data, 100, value);
			CHECK_BLANK(ep->buffer.data + 100, 100);
		}
	}
}

TEST(largest_region_is_reached_to_its_end)
{
	size_t size = 16 * MIB;
	uint8_t *region = map_pages(NULL, size);
	struct endpoint *ep = listen_on(with_builders(OPTIONS()), region, size, BY_WORD);

	CHECK_OK(notify(ep, 0, NOTIFY(size - 4, UINT8_MAX)));
	take_word(region, size, size - 4, UINT8_MAX);
	CHECK_UNTOUCHED(&ep->buffer);
}

TEST(no_receive_is_consumed)
{
	uint8_t *region = map_pages(NULL, REGION_SIZE);
	struct endpoint *ep = listen_on(with_builders(OPTIONS()), region, REGION_SIZE, BY_WORD);

	post_recv(ep, 1, 0, 100);
	CHECK_OK(notify(ep, 8, NOTIFY(0, 1)));
	EXPECT_NO_WC(ep->recv_cq);
	REMOTE_SENDS(ep, 100, 2);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	take_word(region, REGION_SIZE, 0, 1);
}

TEST(offset_outside_the_region_writes_nothing)
{
	/* The second region ends in the middle of the word at 64. */
	static const size_t sizes[] = { 64, 66, 1 };
	struct endpoint *plain = with_builders(OPTIONS());
	uint8_t *page = memset(map_pages(NULL, PAGE), BLANK, PAGE);

	FOR_EACH(size, sizes) {
		struct endpoint *ep = listen_on(plain, page, *size, BY_WORD);

		note("a region of %zu bytes", *size);
		CHECK_EQ(notify(ep, 100, NOTIFY(*size & ~3, 1)), IBV_WC_REM_INV_REQ_ERR);
		CHECK_BLANK(page, PAGE);
		CHECK_UNTOUCHED(&ep->buffer);
	}
}

TEST(plain_receive_cq_writes_nothing)
{
	struct endpoint *ep = with_builders(OPTIONS());

	CHECK_EQ(notify(ep, 100, NOTIFY(0, 1)), IBV_WC_REM_INV_REQ_ERR);
	CHECK_UNTOUCHED(&ep->buffer);
}

TEST(refused_payload_is_not_notified)
{
	uint8_t *region = map_pages(NULL, REGION_SIZE);
	struct endpoint *ep = listen_on(with_builders(OPTIONS()), region, REGION_SIZE, BY_WORD);
	struct request overlong = { .addr = (uintptr_t)ep->buffer.data + 1,
				    .rkey = ep->buffer.mr->rkey,
				    .length = ep->buffer.size,
				    .seed = NOTIFY(0, 1) };

	CHECK_EQ(remote_call(ep, write_notify, &overlong), IBV_WC_REM_ACCESS_ERR);
	CHECK_BLANK(region, REGION_SIZE);
	CHECK_UNTOUCHED(&ep->buffer);
}

TEST(only_rc_can_notify, once)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND };

	FOR_EACH(type, types) {
		struct endpoint *ep = with_builders(OPTIONS(.type = *type));

		note("type %d", *type);
		build_notify(ep, REQUEST(.length = 8));
		CHECK_EQ(ibv_wr_complete(ibv_qp_to_qp_ex(ep->qp)), EINVAL);
		EXPECT_NO_WC(ep->send_cq);
	}
}

/* Watches the word while the payload is on its way, then looks at the payload's end first. */
static void race_payloads(struct endpoint *plain, uint32_t *word, size_t region_size)
{
	const size_t lengths[] = { 8, 4097, 64 * KIB, plain->buffer.size };
	struct endpoint *ep = listen_on(plain, word, region_size, BY_WORD);
	volatile uint8_t *payload = ep->buffer.data;
	static uint8_t value;

	FOR_EACH(length, lengths) {
		note("%zu bytes", *length);
		for (int round = 0; round < 16; round++) {
			start_notify(ep, *length, NOTIFY(0, ++value));
			WAIT_UNTIL(__atomic_load_n(word, __ATOMIC_ACQUIRE) == value);
			CHECK_EQ(payload[*length - 1], value);
			CHECK_FILLED(ep->buffer.data, *length, value);
			CHECK_OK(remote_result(ep));
		}
	}
}

/* The mode decides the payload's way. The word is reached both ways in each. */
TEST(notify_comes_after_the_last_byte)
{
	struct endpoint *plain = with_builders(OPTIONS(.size = 3 * MIB, .misalign = 100));

	race_payloads(plain, MUST(softhcadv_alloc(plain->context, PAGE)), PAGE);
	race_payloads(plain, MUST(aligned_alloc(64, 64)), 64);
}
