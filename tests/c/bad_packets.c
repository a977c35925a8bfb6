/* Packets that break the rules are dropped or refused, are counted, and change no memory. */
#include "support/host.h"
#include "support/mock.h"

MODES(mock_peer);

/* The next one wraps to 0. */
#define PSN 0xffffff
#define MTU 1024
#define LENGTH 64

static struct endpoint *connected(void)
{
	/* Without a time-out, so that the device sends nothing of its own accord. */
	return connect_to_mock(OPTIONS(.timeout = 0), PSN);
}

static struct packet *good_write(const struct endpoint *ep, uint32_t psn)
{
	return rdma(ep, RC_WRITE_ONLY, psn, 0, LENGTH, LENGTH);
}

static void expect_count(const char *name, uint64_t count)
{
	WAIT_UNTIL(counter(name) >= count);
	CHECK_EQ(counter(name), count);
}

/* Nothing has been answered or written, and the QP still takes its first packet. */
static void expect_no_effect(struct endpoint *ep)
{
	mock_expect_silence();
	CHECK_UNTOUCHED(&ep->buffer);
	mock_send(good_write(ep, PSN));
	mock_expect_answer(ACK, PSN);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, LENGTH, 1);
	EXPECT_NO_ASYNC_EVENT(ep->context);
}

static void expect_refusal(struct endpoint *ep, enum syndrome nak, uint32_t psn)
{
	mock_expect_answer(nak, psn);
	EXPECT_ASYNC_EVENT(ep->context,
			   nak == NAK_ACCESS ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
}

TEST(good_packets_are_counted)
{
	static const char *const faults[] = {
		"retransmits", "rnr_naks",  "duplicates",   "out_of_sequence",
		"bad_icrc",    "malformed", "misaddressed",
	};

	expect_no_effect(connected());
	expect_count("packets_received", 1);
	expect_count("packets_sent", 1);
	FOR_EACH(fault, faults)
		CHECK_EQ(counter(*fault), 0);
}

TEST(truncated_headers_are_dropped)
{
	struct endpoint *ep = connected();
	struct packet *packet = good_write(ep, PSN);
	uint64_t sent = 0;

	for (packet->size = 0; packet->size < BTH_SIZE + RETH_SIZE; packet->size++, sent++)
		mock_send(packet);
	for (packet->size = 0; packet->size < ICRC_SIZE; packet->size++, sent++)
		mock_send_raw(packet);
	expect_count("malformed", sent);
	expect_no_effect(ep);
}

TEST(unknown_version_is_dropped)
{
	struct endpoint *ep = connected();
	struct packet *packet = good_write(ep, PSN);

	packet->bytes[1] = 1;
	mock_send(packet);
	expect_count("malformed", 1);
	expect_no_effect(ep);
}

TEST(packet_above_any_mtu_is_refused)
{
	struct endpoint *ep = connected();

	mock_send(rdma(ep, RC_WRITE_ONLY, PSN, 0, 12 * KIB, 12 * KIB));
	expect_refusal(ep, NAK_INVALID_REQUEST, PSN);
	expect_count("malformed", 1);
	CHECK_UNTOUCHED(&ep->buffer);
}

TEST(corrupt_packets_are_dropped)
{
	/* In the PSN, the address, the payload and the ICRC itself. */
	static const size_t offsets[] = { 11, 19, 40, BTH_SIZE + RETH_SIZE + LENGTH + 1 };
	struct endpoint *ep = connected();

	FOR_EACH(offset, offsets) {
		struct packet *packet = good_write(ep, PSN);

		put_icrc(packet);
		packet->bytes[*offset] ^= 0x10;
		mock_send_raw(packet);
	}
	expect_count("bad_icrc", ARRAY_SIZE(offsets));
	expect_no_effect(ep);
}

TEST(packets_for_no_qp_are_dropped)
{
	struct endpoint *ep = connected();

	/* The top byte of a QP number chooses the process. */
	for (int byte = 5; byte <= 7; byte++) {
		struct packet *packet = good_write(ep, PSN);

		packet->bytes[byte] ^= 0x40;
		mock_send(packet);
	}
	expect_count("misaddressed", 3);
	expect_no_effect(ep);
}

TEST(packets_of_another_connection_are_dropped)
{
	struct endpoint *ep = connected(), *unconnected = endpoint_open(OPTIONS());

	mock_send(rdma(ep, UC_WRITE_ONLY, PSN, 0, LENGTH, LENGTH));
	expect_count("misaddressed", 1);

	move_qp(unconnected, IBV_QPS_INIT);
	mock_send(good_write(unconnected, 0));
	expect_count("misaddressed", 2);
	CHECK_UNTOUCHED(&unconnected->buffer);

	mock_bind("127.0.0.4");
	mock_send(good_write(ep, PSN));
	expect_count("misaddressed", 3);
	mock_expect_silence();
	mock_bind(MOCK_ADDRESS);
	expect_no_effect(ep);
}

TEST(packet_of_another_partition_is_dropped)
{
	struct endpoint *ep = connected();
	struct packet *packet = good_write(ep, PSN);
	struct ibv_port_attr port;

	packet->bytes[3] = 0x01;
	mock_send(packet);
	WAIT_UNTIL(!ibv_query_port(ep->context, PORT, &port) && port.bad_pkey_cntr == 1);
	expect_no_effect(ep);
}

TEST(gap_gets_one_nak)
{
	struct endpoint *ep = connected();

	mock_send(good_write(ep, PSN + 1));
	mock_expect_answer(NAK_SEQUENCE, PSN);
	mock_send(good_write(ep, PSN + 2));
	mock_send(good_write(ep, PSN + (1 << 23) - 1));
	expect_count("out_of_sequence", 3);
	expect_no_effect(ep);
}

TEST(duplicate_write_and_send_are_only_acknowledged)
{
	struct endpoint *ep = connected();

	post_recv(ep, 1, KIB, KIB);
	post_recv(ep, 2, KIB, KIB);
	for (int copy = 0; copy < 2; copy++) {
		memset(ep->buffer.data, BLANK, ep->buffer.size);
		mock_send(good_write(ep, PSN));
		/* The answer to a duplicate covers all that has been done. */
		mock_expect_answer(ACK, PSN + copy);
		mock_send(with_payload(ep, RC_SEND_ONLY, PSN + 1, LENGTH));
		mock_expect_answer(ACK, PSN + 1);
		if (!copy)
			EXPECT_SUCCESS(ep->recv_cq, 1);
	}
	EXPECT_NO_WC(ep->recv_cq);
	CHECK_UNTOUCHED(&ep->buffer);
	expect_count("duplicates", 2);
}

TEST(duplicate_read_is_answered_and_checked_again)
{
	struct endpoint *ep = connected();

	fill_pattern(ep->buffer.data, LENGTH, 2);
	for (int copy = 0; copy < 2; copy++) {
		const struct packet *response;

		mock_send(rdma(ep, RC_READ_REQUEST, PSN, 0, LENGTH, 0));
		response = mock_expect(RC_READ_RESPONSE_ONLY, PSN);
		CHECK_EQ(response->size, BTH_SIZE + AETH_SIZE + LENGTH);
		CHECK_PATTERN(response->bytes + BTH_SIZE + AETH_SIZE, LENGTH, 2);
	}
	expect_count("duplicates", 1);

	mock_send(rdma(ep, RC_READ_REQUEST, PSN, ep->buffer.size, LENGTH, 0));
	expect_count("duplicates", 2);
	mock_expect_silence();
}

/* Returns the value that the word held. */
static uint64_t add_one(const struct endpoint *ep, uint32_t psn)
{
	struct packet *packet = packet_to(ep, RC_FETCH_ADD, psn);

	put_number(packet, (uintptr_t)ep->buffer.data, 8);
	put_number(packet, ep->buffer.mr->rkey, 4);
	put_number(packet, 1, 8);
	put_number(packet, 0, 8);
	mock_send(packet);
	return get_number(mock_expect(RC_ATOMIC_ACKNOWLEDGE, psn), BTH_SIZE + AETH_SIZE, 8);
}

TEST(duplicate_atomics_do_not_run_again)
{
	struct endpoint *ep = connected();
	uint64_t *word = (uint64_t *)ep->buffer.data;

	*word = 100;
	for (int copy = 0; copy < 2; copy++)
		for (int i = 0; i < 16; i++)
			CHECK_EQ(add_one(ep, PSN + i), 100 + i);
	CHECK_EQ(*word, 116);
	expect_count("duplicates", 16);
}

TEST(write_with_the_wrong_length_is_refused)
{
	static const struct {
		enum opcode opcode;
		uint32_t length, payload;
	} writes[] = {
		{ RC_WRITE_ONLY, LENGTH, LENGTH + 4 },	{ RC_WRITE_ONLY, LENGTH, LENGTH - 4 },
		{ RC_WRITE_ONLY, 0, LENGTH },		{ RC_WRITE_ONLY, MTU + 4, MTU + 4 },
		{ RC_WRITE_FIRST, 2 * MTU, MTU - 4 },	{ RC_WRITE_FIRST, LENGTH, MTU },
	};

	FOR_EACH(write, writes) {
		struct endpoint *ep = connected();

		note("write %td", write - writes);
		mock_send(rdma(ep, write->opcode, PSN, 0, write->length, write->payload));
		expect_refusal(ep, NAK_INVALID_REQUEST, PSN);
		CHECK_UNTOUCHED(&ep->buffer);
	}
}

TEST(write_cannot_run_past_its_length)
{
	static const enum opcode sequels[] = { RC_WRITE_MIDDLE, RC_WRITE_LAST, RC_SEND_MIDDLE };

	FOR_EACH(sequel, sequels) {
		struct endpoint *ep = connected();
		size_t start = ep->buffer.size - MTU - 4;

		note("opcode %d", *sequel);
		mock_send(rdma(ep, RC_WRITE_FIRST, PSN, start, MTU + 4, MTU));
		mock_expect_answer(ACK, PSN);
		mock_send(with_payload(ep, *sequel, PSN + 1, MTU));
		expect_refusal(ep, NAK_INVALID_REQUEST, PSN + 1);
		CHECK_ONLY_PATTERN(&ep->buffer, start, MTU, 1);
	}
}

TEST(write_stops_when_its_region_goes)
{
	struct endpoint *ep = connected();

	mock_send(rdma(ep, RC_WRITE_FIRST, PSN, 0, 2 * MTU, MTU));
	mock_expect_answer(ACK, PSN);
	CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
	mock_send(with_payload(ep, RC_WRITE_LAST, PSN + 1, MTU));
	expect_refusal(ep, NAK_ACCESS, PSN + 1);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, MTU, 1);
}

TEST(message_cannot_start_in_the_middle)
{
	struct endpoint *ep = connected();

	mock_send(with_payload(ep, RC_WRITE_LAST, PSN, LENGTH));
	expect_refusal(ep, NAK_INVALID_REQUEST, PSN);
	CHECK_UNTOUCHED(&ep->buffer);
}

TEST(range_outside_the_region_is_refused)
{
	for (int kind = 0; kind < 6; kind++) {
		struct endpoint *ep = connected();
		/* Before the start, across the end, and across the end of the address space. */
		size_t offsets[] = { -4, ep->buffer.size - 4, -(uintptr_t)ep->buffer.data - 4 };
		bool reads = kind % 2;

		note("kind %d", kind);
		mock_send(rdma(ep, reads ? RC_READ_REQUEST : RC_WRITE_ONLY, PSN, offsets[kind / 2],
			       LENGTH, reads ? 0 : LENGTH));
		expect_refusal(ep, NAK_ACCESS, PSN);
		CHECK_UNTOUCHED(&ep->buffer);
	}
}

TEST(send_without_a_receive_is_put_off)
{
	struct endpoint *ep = connected();

	mock_send(with_payload(ep, RC_SEND_ONLY, PSN, LENGTH));
	mock_expect_answer(RNR_NAK, PSN);
	expect_no_effect(ep);
}

static void respond(const struct endpoint *ep, enum opcode opcode, enum syndrome syndrome,
		    uint32_t psn, size_t payload)
{
	struct packet *packet = packet_to(ep, opcode, psn);

	/* An ACK's credit count says that there is no count. */
	put_number(packet, syndrome == ACK ? 0x1f : syndrome, 1);
	put_number(packet, 0, 3);
	put_pattern(packet, payload, 1);
	mock_send(packet);
}

TEST(answers_outside_the_window_are_ignored)
{
	struct endpoint *ep = connected();

	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, LENGTH);
	mock_expect(RC_WRITE_ONLY, PSN);
	for (int distance = -1000; distance <= 1000; distance += 2000) {
		respond(ep, RC_ACKNOWLEDGE, ACK, PSN + distance, 0);
		respond(ep, RC_ACKNOWLEDGE, NAK_ACCESS, PSN + distance, 0);
		respond(ep, RC_READ_RESPONSE_ONLY, ACK, PSN + distance, LENGTH);
	}
	expect_count("packets_received", 6);
	EXPECT_NO_WC(ep->send_cq);

	respond(ep, RC_ACKNOWLEDGE, NAK_SEQUENCE, PSN, 0);
	mock_expect(RC_WRITE_ONLY, PSN);
	respond(ep, RC_ACKNOWLEDGE, ACK, PSN, 0);
	EXPECT_SUCCESS(ep->send_cq, 1);
	expect_count("retransmits", 1);
	CHECK_UNTOUCHED(&ep->buffer);
}

TEST(each_rnr_nak_costs_one_retry)
{
	struct endpoint *ep = connect_to_mock(OPTIONS(.timeout = 0, .rnr_retry = 2), PSN);

	post_op(ep, IBV_WR_SEND, 1, 0, LENGTH);
	for (int copy = 0; copy < 1 + 2; copy++) {
		mock_expect(RC_SEND_ONLY, PSN);
		/* With the shortest timer. */
		respond(ep, RC_ACKNOWLEDGE, RNR_NAK | 1, PSN, 0);
	}
	EXPECT_WC(ep->send_cq, 1, IBV_WC_RNR_RETRY_EXC_ERR);
	expect_count("rnr_naks", 3);
}

TEST(response_that_was_not_asked_for_writes_nothing)
{
	for (int reads = 0; reads < 2; reads++) {
		struct endpoint *ep = connect_to_mock(OPTIONS(.timeout = 16, .retry_cnt = 0), PSN);

		note(reads ? "too long for its READ" : "to a WRITE");
		post_op(ep, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, 1, 0, LENGTH);
		mock_expect(reads ? RC_READ_REQUEST : RC_WRITE_ONLY, PSN);
		respond(ep, RC_READ_RESPONSE_ONLY, ACK, PSN, reads ? 2 * LENGTH : LENGTH);
		CHECK_NE(WAIT_WC(ep->send_cq).status, IBV_WC_SUCCESS);
		CHECK_UNTOUCHED(&ep->buffer);
	}
}
