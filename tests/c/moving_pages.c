/* Packets wait while a process moves its registered pages. None is dropped or refused. */
#include "support/bystanders.h"
#include "support/host.h"
#include "support/remote.h"

MODES(packets, udp);

/* Moving this much takes some milliseconds. */
#define SIZE (16 * MIB)
#define MESSAGES 200
#define LENGTH 64
#define SLOT 128

/* With no time-out, nothing is sent again unasked. */
#define PATIENT(kind) OPTIONS(.type = kind, .timeout = 0, .depth = MESSAGES)

static atomic_bool is_over;

/* The region is suspended while its pages are copied, in case the call should replace them. */
static void *fail_to_map_over(void *memory)
{
	for (; !is_over; sleep_ms(5))
		CHECK(mmap(memory, SIZE, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED);
	return NULL;
}

/* A new protection has pages adopted, which pauses the whole process. */
static void *adopt_other_pages(void *ep)
{
	for (; !is_over; sleep_ms(5)) {
		uint8_t *memory = map_pattern(SIZE / 4, 1);
		struct ibv_mr *mr = register_memory(ep, memory, SIZE / 4);

		CHECK_OK(mprotect(memory, SIZE / 4, PROT_READ));
		CHECK_OK(ibv_dereg_mr(mr));
		CHECK_OK(munmap(memory, SIZE / 4));
	}
	return NULL;
}

static uint64_t send_steadily(struct endpoint *ep, const struct request *unused)
{
	for (int i = 0; i < MESSAGES; i++, usleep(500))
		CHECK_OK(perform(ep, REQUEST(IBV_WR_SEND, .length = LENGTH, .seed = i)));
	return 0;
}

static void stop_moving(pthread_t mover)
{
	is_over = true;
	CHECK_OK(pthread_join(mover, NULL));
	is_over = false;
	CHECK_EQ(counter("dropped"), 0);
	CHECK_EQ(counter("retransmits"), 0);
}

static void receive_beside(void *(*move)(void *))
{
	static const enum ibv_qp_type types[] = { IBV_QPT_UD, IBV_QPT_UC, IBV_QPT_RC };
	struct peer *remotes[ARRAY_SIZE(types)];

	FOR_EACH(type, types)
		remotes[type - types] = remote_spawn(PATIENT(*type));
	FOR_EACH(type, types) {
		struct endpoint *ep = endpoint_open(PATIENT(*type));
		uint8_t *memory = map_pattern(SIZE, 1);
		struct ibv_mr *mr = register_memory(ep, memory, SIZE);
		size_t skipped = *type == IBV_QPT_UD ? GRH_SIZE : 0;
		pthread_t mover;

		note("QP type %d", *type);
		remote_connect(ep, remotes[type - types]);
		for (int i = 0; i < MESSAGES; i++) {
			struct ibv_sge sge = { (uintptr_t)memory + i * SLOT, SLOT, mr->lkey };

			CHECK_OK(post_recv_list(ep->qp, i, &sge, 1));
		}
		mover = start_thread(move, move == fail_to_map_over ? (void *)memory : ep);
		remote_start(ep, send_steadily, NULL);
		for (int i = 0; i < MESSAGES; i++) {
			EXPECT_SUCCESS(ep->recv_cq, i);
			CHECK_PATTERN(memory + i * SLOT + skipped, LENGTH, i);
		}
		remote_result(ep);
		stop_moving(mover);
	}
}

TEST(messages_wait_for_a_suspended_region)
{
	receive_beside(fail_to_map_over);
}

TEST(messages_wait_for_an_adoption)
{
	receive_beside(adopt_other_pages);
}

TEST(responses_wait_for_a_suspended_region)
{
	struct endpoint *ep = with_remote(PATIENT(IBV_QPT_RC));
	uint8_t *memory = map_pattern(SIZE, 1);
	struct ibv_sge sge = { (uintptr_t)memory, 8, register_memory(ep, memory, SIZE)->lkey };
	pthread_t mover = start_thread(fail_to_map_over, memory);

	for (int i = 0; i < MESSAGES; i++, usleep(500)) {
		struct ibv_send_wr wr =
			make_wr(ep, i % 2 ? IBV_WR_RDMA_READ : IBV_WR_ATOMIC_FETCH_AND_ADD, i, &sge, 0);

		CHECK_OK(post_wr(ep->qp, &wr));
		EXPECT_SUCCESS(ep->send_cq, i);
	}
	stop_moving(mover);
	CHECK_BLANK(memory, 8);
}
