/* SEND, WRITE and READ between two processes put every byte where it belongs, and no other. */
#include "support/test.h"

MODES(each_mode, virtio);

static const enum ibv_wr_opcode opcodes[] = {
	IBV_WR_SEND,	  IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
	IBV_WR_RDMA_READ,
};

static bool is_send(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

static bool has_immediate(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static void expect_sent(struct endpoint *ep, enum ibv_wr_opcode opcode, uint64_t id, size_t length)
{
	struct ibv_wc wc = EXPECT_SUCCESS(ep->send_cq, id);

	CHECK_EQ(wc.qp_num, ep->qp->qp_num);
	if (opcode == IBV_WR_RDMA_READ) {
		CHECK_EQ(wc.opcode, IBV_WC_RDMA_READ);
		CHECK_EQ(wc.byte_len, length);
	} else {
		CHECK_EQ(wc.opcode, is_send(opcode) ? IBV_WC_SEND : IBV_WC_RDMA_WRITE);
	}
}

static void expect_received(struct endpoint *ep, enum ibv_wr_opcode opcode, uint64_t id,
			    size_t length)
{
	struct ibv_wc wc = EXPECT_SUCCESS(ep->recv_cq, id);

	CHECK_EQ(wc.qp_num, ep->qp->qp_num);
	CHECK_EQ(wc.opcode, is_send(opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
	CHECK_EQ(wc.byte_len, length);
	CHECK_EQ(wc.wc_flags & IBV_WC_WITH_IMM, has_immediate(opcode) ? IBV_WC_WITH_IMM : 0);
	if (has_immediate(opcode))
		CHECK_EQ(wc.imm_data, IMMEDIATE);
}

/* Moves one message between the same range of both buffers, and checks both whole buffers. */
static void transfer(struct endpoint *ep, enum ibv_wr_opcode opcode, size_t offset, size_t length)
{
	static uint64_t count;
	uint64_t id = ++count << 40 | length;
	uint8_t *data = ep->buffer.data + offset;
	bool consumes_receive = is_send(opcode) || has_immediate(opcode);

	note("opcode %d, %zu bytes at %zu, MTU code %d", opcode, length, offset, ep->options.mtu);
	if (ep->initiator != (opcode == IBV_WR_RDMA_READ))
		fill_pattern(data, length, count);
	if (!ep->initiator && consumes_receive)
		post_recv(ep, id, offset, is_send(opcode) ? ep->buffer.size - offset : 0);
	peer_sync(ep->peer);

	if (ep->initiator) {
		post_op(ep, opcode, id, offset, length);
		expect_sent(ep, opcode, id, length);
	} else if (consumes_receive) {
		expect_received(ep, opcode, id, length);
	} else if (ep->options.type == IBV_QPT_UC && length) {
		/* A UC completion says nothing about the far end. */
		WAIT_UNTIL(__atomic_load_n(&data[length - 1], __ATOMIC_ACQUIRE) != BLANK);
	}
	peer_sync(ep->peer);

	CHECK_ONLY_PATTERN(&ep->buffer, offset, length, count);
	memset(data, BLANK, length);
}

static void transfer_each_way(struct endpoint *ep, size_t offset, size_t length)
{
	FOR_EACH(opcode, opcodes)
		if (*opcode != IBV_WR_RDMA_READ || ep->options.type == IBV_QPT_RC)
			transfer(ep, *opcode, offset, length);
}

static void sizes_around_each_mtu(enum ibv_qp_type type)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = type));

	for (enum ibv_mtu code = IBV_MTU_256; code <= IBV_MTU_4096; code++) {
		size_t mtu = 128 << code;
		const size_t lengths[] = { 0, 1, mtu - 1, mtu, mtu + 1, 2 * mtu + 1 };

		ep->options.mtu = code;
		endpoint_connect(ep, ep->peer);
		FOR_EACH(length, lengths)
			transfer_each_way(ep, 5, *length);
	}
	EXPECT_NO_WC(ep->send_cq);
	EXPECT_NO_WC(ep->recv_cq);
	endpoint_close(ep);
}

TEST_EACH_API(rc_sizes_around_each_mtu, each_mode, ipv4, ipv6, virtio)
{
	sizes_around_each_mtu(IBV_QPT_RC);
}

TEST_EACH_API(uc_sizes_around_each_mtu, each_mode, ipv4, ipv6, virtio)
{
	sizes_around_each_mtu(IBV_QPT_UC);
}

/* Short messages have their own paths, which change at lengths that a test cannot know. */
TEST(every_short_length)
{
	struct endpoint *ep = connect_pair(OPTIONS(.size = 8 * KIB));

	for (size_t length = 1; length <= 140; length++)
		transfer_each_way(ep, length % 9, length);
}

TEST_EACH_API(several_mib, each_mode, lossy, virtio)
{
	struct endpoint *ep = connect_pair(OPTIONS(.size = 5 * MIB, .misalign = 77));

	transfer_each_way(ep, 3, 4 * MIB + 12345);
	endpoint_close(ep);
}

/* The first and last pages of such a region are shared with other data, unlike those between. */
TEST(unaligned_region)
{
	size_t page = sysconf(_SC_PAGESIZE), size = 4 * page + 50, head = page - 13;
	const size_t edges[] = { 0, 1, head - 1, head, head + 1,
				 size - 64, size - 63, size - 62, size };
	struct endpoint *ep = connect_pair(OPTIONS(.size = size, .misalign = 13));

	FOR_EACH(from, edges)
		FOR_EACH(to, edges)
			if (*from < *to)
				transfer_each_way(ep, *from, *to - *from);
	endpoint_close(ep);
}

TEST(region_within_one_page)
{
	struct endpoint *ep = connect_pair(OPTIONS(.size = 100, .misalign = 1001));

	transfer_each_way(ep, 0, 100);
	endpoint_close(ep);
}

TEST(every_advertised_gid)
{
	const union ibv_gid loopback = { .raw = { [10] = 0xff, 0xff, 127, 0, 0, 1 } };
	struct endpoint *ep = connect_pair(OPTIONS());
	struct ibv_port_attr port;
	union ibv_gid gid;

	CHECK_OK(memcmp(&ep->remote.gid, &loopback, sizeof(loopback)));
	CHECK_OK(ibv_query_port(ep->context, PORT, &port));
	for (int index = 0; index < port.gid_tbl_len; index++) {
		CHECK_OK(ibv_query_gid(ep->context, PORT, index, &gid));
		if (!gid.global.subnet_prefix && !gid.global.interface_id)
			continue;
		ep->options.gid_index = index;
		endpoint_connect(ep, ep->peer);
		transfer_each_way(ep, 0, 3000);
	}
}

TEST(addressed_by_lid)
{
	transfer_each_way(connect_pair(OPTIONS(.no_grh = true)), 0, 3000);
}

TEST_EACH_API(empty_messages_need_no_key)
{
	const enum ibv_wr_opcode empty[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
					     IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND };
	struct endpoint *ep = connect_pair(OPTIONS());

	if (ep->initiator) {
		ep->remote.addr = ep->remote.rkey = 0;
		FOR_EACH(opcode, empty) {
			struct ibv_send_wr wr = make_wr(ep, *opcode, *opcode, NULL, 0);

			CHECK_OK(post_wr(ep->qp, &wr));
			expect_sent(ep, *opcode, *opcode, 0);
		}
	} else {
		for (int id = 1; id <= 3; id++)
			CHECK_OK(post_recv_list(ep->qp, id, NULL, 0));
		expect_received(ep, IBV_WR_RDMA_WRITE_WITH_IMM, 1, 0);
		expect_received(ep, IBV_WR_SEND, 2, 0);
		EXPECT_NO_WC(ep->recv_cq);
	}
}

TEST_EACH_API(immediate_into_receive_without_sge)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	if (ep->initiator) {
		fill_pattern(ep->buffer.data, 5000, 1);
		post_op(ep, IBV_WR_RDMA_WRITE_WITH_IMM, 1, 0, 5000);
		EXPECT_SUCCESS(ep->send_cq, 1);
	} else {
		CHECK_OK(post_recv_list(ep->qp, 2, NULL, 0));
		expect_received(ep, IBV_WR_RDMA_WRITE_WITH_IMM, 2, 5000);
		CHECK_ONLY_PATTERN(&ep->buffer, 0, 5000, 1);
	}
}

TEST_EACH_API(region_with_iova)
{
	const uint64_t iovas[] = { 24, 0x123456780000 + 24 };
	struct endpoint *ep = connect_pair(OPTIONS(.misalign = 24));
	struct buffer *buffer = &ep->buffer;

	FOR_EACH(iova, iovas) {
		struct ibv_sge out = { *iova + 100, 9000 }, back = { *iova + 20000, 9000 };
		struct ibv_send_wr write, read;

		note("iova %#llx", (long long)*iova);
		CHECK_OK(ibv_dereg_mr(buffer->mr));
		memset(buffer->data, BLANK, buffer->size);
		buffer->mr = MUST(ibv_reg_mr_iova(ep->pd, buffer->data, buffer->size, *iova,
						  ACCESS_ALL));
		out.lkey = back.lkey = buffer->mr->lkey;
		ep->remote.rkey = peer_swap(ep->peer, buffer->mr->rkey);
		ep->remote.addr = *iova;

		if (ep->initiator) {
			fill_pattern(buffer->data + 100, 9000, 1);
			write = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &out, 7);
			read = make_wr(ep, IBV_WR_RDMA_READ, 2, &back, 7);
			write.next = &read;
			CHECK_OK(post_wr(ep->qp, &write));
			EXPECT_SUCCESS(ep->send_cq, 1);
			EXPECT_SUCCESS(ep->send_cq, 2);
			CHECK_PATTERN(buffer->data + 20000, 9000, 1);
		}
		peer_sync(ep->peer);
		if (!ep->initiator)
			CHECK_ONLY_PATTERN(buffer, 7, 9000, 1);
	}
}

/* As when it sits at a breakpoint. Only the same-host engine can do this. */
TEST_EACH_API(stopped_target, mapped, copied, virtio)
{
	size_t half = 2 * MIB;
	struct endpoint *ep = connect_pair(OPTIONS(.size = 2 * half, .misalign = 100));

	if (!ep->initiator)
		fill_pattern(ep->buffer.data + half, half, 2);
	peer_sync(ep->peer);
	if (ep->initiator) {
		peer_stop(ep->peer);
		fill_pattern(ep->buffer.data, half, 1);
		post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, half);
		post_op(ep, IBV_WR_RDMA_READ, 2, half, half);
		EXPECT_SUCCESS(ep->send_cq, 1);
		EXPECT_SUCCESS(ep->send_cq, 2);
		peer_continue(ep->peer);
	}
	peer_sync(ep->peer);
	CHECK_PATTERN(ep->buffer.data, half, 1);
	CHECK_PATTERN(ep->buffer.data + half, half, 2);
}

/* Neither side polls or posts while the rest of a long message moves. */
TEST(long_write_finishes_unattended)
{
	size_t size = 6 * MIB;
	struct endpoint *ep = connect_pair(OPTIONS(.size = size));

	if (ep->initiator) {
		fill_pattern(ep->buffer.data, size, 1);
		post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, size);
	} else {
		WAIT_UNTIL(__atomic_load_n(&ep->buffer.data[size - 1], __ATOMIC_ACQUIRE) != BLANK);
		CHECK_ONLY_PATTERN(&ep->buffer, 0, size, 1);
	}
}

TEST_EACH_API(fence_waits_for_read)
{
	size_t half = 2 * MIB;
	struct endpoint *ep = connect_pair(OPTIONS(.size = 2 * half));
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, half);
	struct ibv_send_wr read = make_wr(ep, IBV_WR_RDMA_READ, 1, &sge, 0);
	struct ibv_send_wr write_back = make_wr(ep, IBV_WR_RDMA_WRITE, 2, &sge, half);

	if (!ep->initiator)
		fill_pattern(ep->buffer.data, half, 1);
	peer_sync(ep->peer);
	if (ep->initiator) {
		read.next = &write_back;
		write_back.send_flags |= IBV_SEND_FENCE;
		CHECK_OK(post_wr(ep->qp, &read));
		EXPECT_SUCCESS(ep->send_cq, 1);
		EXPECT_SUCCESS(ep->send_cq, 2);
	}
	peer_sync(ep->peer);
	if (!ep->initiator)
		CHECK_PATTERN(ep->buffer.data + half, half, 1);
}

TEST_EACH_API(qp_connected_to_itself)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	ep->remote = endpoint_address(ep);
	bring_up(ep);
	fill_pattern(ep->buffer.data, 9000, 1);
	post_recv(ep, 1, 30000, 9000);
	post_op(ep, IBV_WR_SEND, 2, 0, 9000);
	expect_received(ep, IBV_WR_SEND, 1, 9000);
	expect_sent(ep, IBV_WR_SEND, 2, 9000);
	CHECK_PATTERN(ep->buffer.data + 30000, 9000, 1);
	endpoint_close(ep);
}

#define SLOTS 16
#define SLOT_SIZE 2048
#define STREAM_LENGTH 5000

static size_t stream_message_size(uint64_t id)
{
	return id % 3 ? id % 70 : id * 37 % SLOT_SIZE;
}

/* Both sides send at once, with the queues kept full, so every ring wraps many times. */
TEST_EACH_API(streams_both_ways, each_mode, lossy, virtio)
{
	struct endpoint *ep = connect_pair(OPTIONS(.depth = SLOTS));
	uint64_t posted = 0, sent = 0, received = 0;
	size_t outbox = SLOTS * SLOT_SIZE;
	uint64_t last_progress = now_ns();
	struct ibv_wc wc;

	for (int slot = 0; slot < SLOTS; slot++)
		post_recv(ep, slot, slot * SLOT_SIZE, SLOT_SIZE);
	while (sent < STREAM_LENGTH || received < STREAM_LENGTH) {
		for (; posted < STREAM_LENGTH && posted - sent < SLOTS; posted++) {
			size_t offset = outbox + posted % SLOTS * SLOT_SIZE;

			fill_pattern(ep->buffer.data + offset, stream_message_size(posted), posted);
			post_op(ep, IBV_WR_SEND, posted, offset, stream_message_size(posted));
		}
		for (; poll_wc(ep->send_cq, &wc); sent++) {
			CHECK_EQ(wc.status, IBV_WC_SUCCESS);
			CHECK_EQ(wc.wr_id, sent);
			last_progress = now_ns();
		}
		for (; poll_wc(ep->recv_cq, &wc); received++) {
			size_t offset = received % SLOTS * SLOT_SIZE;

			CHECK_EQ(wc.status, IBV_WC_SUCCESS);
			CHECK_EQ(wc.wr_id, received);
			CHECK_EQ(wc.byte_len, stream_message_size(received));
			CHECK_PATTERN(ep->buffer.data + offset, wc.byte_len, received);
			post_recv(ep, received + SLOTS, offset, SLOT_SIZE);
			last_progress = now_ns();
		}
		keep_waiting(HERE, "the streams", last_progress);
	}
}
