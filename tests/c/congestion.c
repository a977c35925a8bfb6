/* What a peer sees of probes and ECN, and how the device answers a NIC's habits. */
#include <dirent.h>
#include <sched.h>
#include <signal.h>

#include "support/host.h"
#include "support/mock.h"

MODES(mock_peer);

#define PSN 0xffffff
#define LENGTH 64
#define MTU 1024
#define ECT 2
#define CE 3

static void acknowledge(const struct endpoint *ep, uint32_t psn)
{
	struct packet *packet = packet_to(ep, RC_ACKNOWLEDGE, psn);

	/* The credit count says that there is no count. */
	put_number(packet, 0x1f000000, AETH_SIZE);
	mock_send(packet);
}

static void send_cnp(const struct endpoint *ep)
{
	struct packet *packet = packet_to(ep, CNP, 0);

	/* BECN, and no request for an ACK. */
	packet->bytes[4] = 0x40;
	packet->bytes[8] = 0;
	put_number(packet, 0, 8);
	put_number(packet, 0, 8);
	mock_send(packet);
}

TEST(silence_lasts_for_every_retry)
{
	struct endpoint *ep = connect_to_mock(OPTIONS(.timeout = 12), PSN);
	uint64_t start = now_ns(), repeats;

	post_op(ep, IBV_WR_SEND, 1, 0, LENGTH);
	EXPECT_WC(ep->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
	CHECK_GE(now_ns() - start, 8 * (4096 << 12));
	/* Each attempt may also have probes. */
	repeats = counter("retransmits");
	CHECK_GE(repeats, 7);
	CHECK_LE(repeats, 3 * 8);
	for (uint64_t copy = 0; copy <= repeats; copy++)
		mock_expect(RC_SEND_ONLY, PSN);
	mock_expect_silence();
}

TEST(lost_tail_is_probed_for_without_a_retry)
{
	/* The time-out is over a minute. */
	struct endpoint *ep = connect_to_mock(OPTIONS(.timeout = 24, .retry_cnt = 0), PSN);

	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, LENGTH);
	for (int copy = 0; copy < 3; copy++)
		mock_expect(RC_WRITE_ONLY, PSN);
	acknowledge(ep, PSN);
	EXPECT_SUCCESS(ep->send_cq, 1);
}

/* Keeps the device's thread from running before this one, when both can. */
static void outrun_other_threads(void)
{
	DIR *threads = MUST(opendir("/proc/self/task"));
	cpu_set_t one = { 0 };

	CPU_SET(sched_getcpu(), &one);
	for (struct dirent *entry; (entry = readdir(threads));) {
		pid_t thread = atoi(entry->d_name);

		CHECK_OK(sched_setaffinity(thread, sizeof(one), &one));
		if (thread && thread != getpid())
			CHECK_OK(sched_setscheduler(thread, SCHED_IDLE, &(struct sched_param){ 0 }));
	}
	closedir(threads);
}

TEST(an_ack_that_came_while_the_sender_was_stopped_counts)
{
	struct endpoint *ep = connect_to_mock(OPTIONS(.timeout = 16, .retry_cnt = 0), PSN);
	pid_t sender = getpid(), helper = fork_bound();

	if (!helper) {
		mock_expect(RC_WRITE_ONLY, PSN);
		CHECK_OK(kill(sender, SIGSTOP));
		usleep(50 * 1000);
		acknowledge(ep, PSN);
		usleep(300 * 1000);
		_exit(kill(sender, SIGCONT));
	}
	outrun_other_threads();
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, LENGTH);
	for (uint64_t end = now_ns() + 300 * 1000 * 1000; now_ns() < end;)
		;
	post_op(ep, IBV_WR_RDMA_WRITE, 2, 0, LENGTH);
	EXPECT_SUCCESS(ep->send_cq, 1);
}

TEST(long_reads_in_a_row_get_no_nak)
{
	enum { READS = 4, PACKETS = 300, SMALL_MTU = 256 };
	struct endpoint *ep =
		connect_to_mock(OPTIONS(.mtu = IBV_MTU_256, .size = PACKETS * SMALL_MTU), PSN);
	struct packet requests[READS];

	for (int i = 0; i < READS; i++)
		requests[i] = *rdma(ep, RC_READ_REQUEST, PSN + i * PACKETS, 0, ep->buffer.size, 0);
	mock_send_batch(requests, READS);
	for (int i = 0; i < READS * PACKETS; i++)
		mock_expect(i % PACKETS == 0	       ? RC_READ_RESPONSE_FIRST :
			    i % PACKETS == PACKETS - 1 ? RC_READ_RESPONSE_LAST :
							 RC_READ_RESPONSE_MIDDLE,
			    PSN + i);
	mock_expect_silence();
}

TEST(only_a_marked_packet_gets_a_cnp)
{
	struct endpoint *ep = connect_to_mock(OPTIONS(.traffic_class = ECT), PSN);
	const struct packet *cnp;

	mock_set_traffic_class(ECT);
	mock_send(rdma(ep, RC_WRITE_ONLY, PSN, 0, LENGTH, LENGTH));
	mock_expect_answer(ACK, PSN);

	mock_set_traffic_class(CE);
	mock_send(rdma(ep, RC_WRITE_ONLY, PSN + 1, 0, LENGTH, LENGTH));
	cnp = mock_expect(CNP, 0);
	CHECK_EQ(cnp->size, BTH_SIZE + 16);
	CHECK_EQ(cnp->bytes[4], 0x40);
	mock_expect_answer(ACK, PSN + 1);

	/* Two hosts would otherwise notify each other for ever. */
	send_cnp(ep);
	mock_expect_silence();
	CHECK_EQ(counter("cnps_sent"), 1);
	CHECK_EQ(counter("cnps_received"), 1);
	CHECK_EQ(counter("malformed"), 0);
}

/* How many packets of a long WRITE come before the device wants an acknowledgement. */
static int first_flight(int cnps)
{
	struct endpoint *ep = connect_to_mock(OPTIONS(.timeout = 0, .size = 256 * MTU), PSN);
	int packets;

	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, LENGTH);
	mock_expect(RC_WRITE_ONLY, PSN);
	acknowledge(ep, PSN);
	EXPECT_SUCCESS(ep->send_cq, 1);
	for (int i = 0; i < cnps; i++)
		send_cnp(ep);
	WAIT_UNTIL(counter("cnps_received") == (uint64_t)cnps);
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, ep->buffer.size);
	mock_expect(RC_WRITE_FIRST, PSN + 1);
	packets = 1 + mock_discard();
	endpoint_close(ep);
	return packets;
}

TEST(cnp_slows_the_sender)
{
	int unhindered = first_flight(0);

	CHECK_LE(first_flight(1), unhindered * 3 / 4);
}

TEST(a_slowed_qp_answers_reads_between_its_own_packets)
{
	enum { PACKETS = 1024 };
	struct endpoint *ep = connect_to_mock(OPTIONS(.timeout = 0, .size = PACKETS * MTU), PSN);
	const struct packet *packet;

	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, ep->buffer.size);
	for (int seen = 0; (packet = mock_receive())->bytes[0] != RC_READ_RESPONSE_ONLY; seen++) {
		CHECK_LE(seen, PACKETS / 2);
		acknowledge(ep, get_number(packet, 9, 3));
		send_cnp(ep);
		if (seen == PACKETS / 4)
			mock_send(rdma(ep, RC_READ_REQUEST, PSN, 0, LENGTH, 0));
	}
}

static bool asks_for_an_ack(const struct packet *packet)
{
	return packet->bytes[8] & 0x80;
}

/* Posts two WRITEs at once. With `is_bad`, the second has a wrong lkey. */
static void post_two_writes(struct endpoint *ep, bool is_bad)
{
	struct ibv_sge good = buffer_sge(&ep->buffer, 0, LENGTH), other = good;
	struct ibv_send_wr first = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &good, 0);
	struct ibv_send_wr second = make_wr(ep, IBV_WR_RDMA_WRITE, 2, &other, 0);

	other.lkey += is_bad;
	first.next = &second;
	CHECK_OK(post_wr(ep->qp, &first));
}

TEST(only_the_last_of_a_list_asks_for_an_ack)
{
	struct endpoint *ep = connect_to_mock(OPTIONS(.timeout = 0), PSN);

	post_two_writes(ep, false);
	CHECK(!asks_for_an_ack(mock_expect(RC_WRITE_ONLY, PSN)));
	CHECK(asks_for_an_ack(mock_expect(RC_WRITE_ONLY, PSN + 1)));
	acknowledge(ep, PSN + 1);
	EXPECT_SUCCESS(ep->send_cq, 1);
	EXPECT_SUCCESS(ep->send_cq, 2);
}

TEST(a_list_that_ends_badly_still_completes, packets)
{
	struct endpoint *ep = connect_pair(OPTIONS(.timeout = 0));

	if (ep->initiator) {
		post_two_writes(ep, true);
		EXPECT_SUCCESS(ep->send_cq, 1);
		EXPECT_WC(ep->send_cq, 2, IBV_WC_LOC_PROT_ERR);
	}
}

/* The mock answers a WRITE of two packets. Each must have a RETH of its own if it `is_split`. */
static void write_two_packets(struct endpoint *ep, uint32_t psn, size_t offset, bool is_split)
{
	post_op(ep, IBV_WR_RDMA_WRITE, 1, offset, MTU + LENGTH);
	for (int i = 0; i < 2; i++) {
		const struct packet *packet =
			mock_expect(is_split ? RC_WRITE_ONLY : i ? RC_WRITE_LAST : RC_WRITE_FIRST, psn + i);

		if (is_split) {
			CHECK_EQ(get_number(packet, BTH_SIZE, 8), ep->remote.addr + offset + i * MTU);
			CHECK_EQ(get_number(packet, BTH_SIZE + 12, 4), i ? LENGTH : MTU);
		}
	}
	acknowledge(ep, psn + 1);
	EXPECT_SUCCESS(ep->send_cq, 1);
}

TEST(a_write_is_split_only_where_its_key_has_been_accepted)
{
	struct endpoint *ep = connect_to_mock(OPTIONS(.timeout = 0), PSN);

	write_two_packets(ep, PSN, 0, false);
	write_two_packets(ep, PSN + 2, 8 * MTU, false);
	write_two_packets(ep, PSN + 4, 4 * MTU, true);
	write_two_packets(ep, PSN + 6, 8 * MTU + 1, false);
	ep->remote.rkey++;
	write_two_packets(ep, PSN + 8, 4 * MTU, false);
}
