/* However many QPs and processes send packets at once, only a dead peer makes one fail. */
#include "support/host.h"
#include "support/test.h"

/* All attempts together last for a second, which is less than most of these cases take. */
#define TIMEOUT 15
#define CROWD(...)                                                                               \
	OPTIONS(.timeout = TIMEOUT, .depth = 2, .max_sge = 1, .max_inline = 0, .mtu = IBV_MTU_4096, \
		__VA_ARGS__)

/* QPs that share their CQs and a buffer, whose first half is sent and whose second is filled. */
struct crowd {
	struct endpoint *members;
	int count;
	size_t length;
};

static struct crowd open_crowd(int count, size_t length, const struct options *options)
{
	struct crowd crowd = { MUST(calloc(count, sizeof(struct endpoint))), count, length };
	struct options sized = *options;
	struct endpoint *ep;

	sized.size = 2 * length;
	ep = endpoint_open(&sized);
	CHECK_OK(ibv_resize_cq(ep->send_cq, count));
	CHECK_OK(ibv_resize_cq(ep->recv_cq, count));
	fill_pattern(ep->buffer.data, length, 1);
	for (int i = 0; i < count; i++) {
		crowd.members[i] = *ep;
		crowd.members[i].qp = create_qp(ep);
	}
	return crowd;
}

/* Forks. Each QP is connected to its twin in the other process. */
static struct crowd connect_crowds(int count, size_t length, const struct options *options)
{
	struct peer *peer = peer_fork();
	struct crowd crowd = open_crowd(count, length, options);

	for (int i = 0; i < count; i++) {
		exchange_addresses(&crowd.members[i], peer);
		bring_up(&crowd.members[i]);
	}
	peer_sync(peer);
	return crowd;
}

static void post_on_each(const struct crowd *crowd, enum ibv_wr_opcode opcode)
{
	bool reads = opcode == IBV_WR_RDMA_READ;

	for (int i = 0; i < crowd->count; i++) {
		struct endpoint *ep = &crowd->members[i];
		struct ibv_sge sge = buffer_sge(&ep->buffer, reads * crowd->length, crowd->length);
		struct ibv_send_wr wr = make_wr(ep, opcode, 0, &sge, !reads * crowd->length);

		CHECK_OK(post_wr(ep->qp, &wr));
	}
}

static void expect_of_each(const struct crowd *crowd, enum ibv_wc_status status)
{
	for (int i = 0; i < crowd->count; i++)
		EXPECT_WC(crowd->members->send_cq, 0, status);
}

static void check_filled_half(const struct crowd *crowd)
{
	CHECK_PATTERN(crowd->members->buffer.data + crowd->length, crowd->length, 1);
}

/* The initiator makes each request `rounds` times on every QP. */
static void transfer(const struct crowd *crowd, enum ibv_wr_opcode opcode, int rounds)
{
	const struct endpoint *ep = crowd->members;

	for (int round = 0; round < rounds && ep->initiator; round++) {
		post_on_each(crowd, opcode);
		expect_of_each(crowd, IBV_WC_SUCCESS);
	}
	peer_sync(ep->peer);
	if (ep->initiator == (opcode == IBV_WR_RDMA_READ))
		check_filled_half(crowd);
}

TEST(ten_thousand_qps_send_at_once, packets, two_hosts)
{
	struct crowd crowd = connect_crowds(10000, 8, CROWD());

	for (int i = 0; i < crowd.count; i++)
		post_recv(&crowd.members[i], 0, crowd.length, crowd.length);
	peer_sync(crowd.members->peer);
	post_on_each(&crowd, IBV_WR_SEND);
	expect_of_each(&crowd, IBV_WC_SUCCESS);
	for (int i = 0; i < crowd.count; i++)
		EXPECT_SUCCESS(crowd.members->recv_cq, 0);
	check_filled_half(&crowd);
}

TEST(a_thousand_qps_read_at_once, two_hosts)
{
	struct crowd crowd = connect_crowds(1024, 256 * KIB, CROWD());

	transfer(&crowd, IBV_WR_RDMA_READ, 1);
}

/* The link needs more time for them all than any one may wait for an answer. */
TEST(a_slow_link_is_not_flooded, bottleneck)
{
	struct crowd crowd = connect_crowds(256, 64 * KIB, CROWD());

	transfer(&crowd, IBV_WR_RDMA_WRITE, 1);
	if (crowd.members->initiator)
		CHECK_LE(counter("retransmits"), counter("packets_sent") / 3);
}

/* One time-out would outlast the case, and would also fail the QP. */
TEST(loss_costs_no_time_out, lossy)
{
	struct crowd crowd = connect_crowds(4, 256 * KIB, CROWD(.timeout = 24, .retry_cnt = 0));

	transfer(&crowd, IBV_WR_RDMA_WRITE, 10);
	transfer(&crowd, IBV_WR_RDMA_READ, 10);
}

/* Taken a window at a time, they would outlast the case. */
TEST(a_stopped_peer_fails_every_qp, udp)
{
	struct crowd crowd = connect_crowds(1000, 64 * KIB, CROWD(.timeout = 13));
	struct peer *peer = crowd.members->peer;

	if (crowd.members->initiator) {
		uint64_t start = now_ns();

		peer_stop(peer);
		post_on_each(&crowd, IBV_WR_RDMA_WRITE);
		EXPECT_WC(crowd.members->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
		CHECK_GE(now_ns() - start, 8 * (4096 << 13));
		crowd.count--;
		expect_of_each(&crowd, IBV_WC_RETRY_EXC_ERR);
		peer_kill(peer);
	} else {
		peer_sync(peer);
	}
}

#define RANKS 60

static void be_a_rank(int rank, struct peer *parent)
{
	struct crowd crowd = open_crowd(RANKS, 64 * KIB, CROWD(.timeout = usual_timeout()));

	for (int i = 0; i < RANKS; i++) {
		struct address own = endpoint_address(&crowd.members[i]);

		peer_send(parent, &own, sizeof(own));
	}
	for (int i = 0; i < RANKS; i++) {
		peer_recv(parent, &crowd.members[i].remote, sizeof(struct address));
		bring_up(&crowd.members[i]);
	}
	note("rank %d", rank);
	peer_sync(parent);
	post_on_each(&crowd, IBV_WR_RDMA_WRITE);
	expect_of_each(&crowd, IBV_WC_SUCCESS);
	peer_sync(parent);
	check_filled_half(&crowd);
}

TEST(sixty_processes_write_all_to_all, packets, udp)
{
	static struct address addresses[RANKS][RANKS];
	struct peer *ranks[RANKS];

	for (int rank = 0; rank < RANKS; rank++) {
		ranks[rank] = peer_fork();
		if (!ranks[rank]->is_child)
			return be_a_rank(rank, ranks[rank]);
	}
	for (int rank = 0; rank < RANKS; rank++)
		peer_recv(ranks[rank], addresses[rank], sizeof(addresses[rank]));
	for (int rank = 0; rank < RANKS; rank++)
		for (int other = 0; other < RANKS; other++)
			peer_send(ranks[rank], &addresses[other][rank], sizeof(struct address));
	/* They start together, and nobody leaves before the last has finished. */
	for (int barrier = 0; barrier < 2; barrier++) {
		FOR_EACH(rank, ranks)
			peer_recv(*rank, &(uint64_t){ 0 }, sizeof(uint64_t));
		FOR_EACH(rank, ranks)
			peer_send(*rank, &(uint64_t){ 0 }, sizeof(uint64_t));
	}
}
