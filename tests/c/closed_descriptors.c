/* Programs that close descriptors which they did not open, reuse the numbers, or exec. */
#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "support/pages.h"
#include "support/remote.h"
#include "support/rounds.h"
#include "support/usage.h"

/* Above every number that the device uses here. */
#define TOP 400

/* Every number below TOP but `kept` is the same socket, which has one message waiting. */
struct bait {
	int kept, far_end;
	ino_t inode;
};

/* A thread that has checked a number and not yet used it cannot know that it has changed hands. */
static void let_uses_finish(void)
{
	DIR *threads = MUST(opendir("/proc/self/task"));

	for (struct dirent *entry; (entry = readdir(threads));) {
		pid_t thread = atoi(entry->d_name);

		WAIT_UNTIL(!thread || thread == gettid() || is_asleep(thread));
	}
	closedir(threads);
}

static struct bait take_every_number(int kept)
{
	struct bait bait = { kept };
	struct stat found;
	int ends[2];

	for (int fd = 3; fd < TOP; fd++)
		if (fd != kept)
			close(fd);
	let_uses_finish();
	CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, ends));
	CHECK_EQ(write(ends[1], "for the program", 16), 16);
	bait.far_end = fcntl(ends[1], F_DUPFD, TOP);
	close(ends[1]);
	for (int fd = 0; fd < TOP - 1;)
		CHECK_GE(fd = dup(ends[0]), 0);
	CHECK_OK(fstat(ends[0], &found));
	bait.inode = found.st_ino;
	return bait;
}

/* Nobody has read, written or closed the bait. Frees its numbers. */
static void check_bait(struct bait bait)
{
	char text[64];
	struct stat found;

	CHECK_EQ(read(TOP - 1, text, sizeof(text)), 16);
	CHECK_EQ(read(bait.far_end, text, sizeof(text)), -1);
	for (int fd = 3; fd < TOP; fd++) {
		if (fd == bait.kept)
			continue;
		if (fstat(fd, &found) || found.st_ino != bait.inode)
			FAIL("descriptor %d was closed or replaced", fd);
		close(fd);
	}
	close(bait.far_end);
}

/* Posts without waiting, so that the other side is busy when it closes its descriptors. */
static uint64_t start_stream(struct endpoint *ep, const struct request *unused)
{
	for (int i = 0; i < 16; i++)
		post_op(ep, i % 2 ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, 0, 0, 16 * KIB);
	return 0;
}

/* Any of these may fail. */
static void use_at_random(struct endpoint *ep)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, KIB);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 0, &sge, 0);
	struct ibv_port_attr port;
	struct ibv_wc wc;

	switch (random_below(7)) {
	case 0:
		post_wr(ep->qp, &wr);
		break;
	case 1:
		poll_wc(ep->send_cq, &wc);
		break;
	case 2:
		ibv_req_notify_cq(ep->send_cq, 0);
		break;
	case 3:
		ibv_query_port(ep->context, PORT, &port);
		break;
	case 4:
		ibv_reg_mr(ep->pd, ep->buffer.data, ep->buffer.size, ACCESS_ALL);
		break;
	case 5:
		ibv_create_cq(ep->context, 1000, NULL, NULL, 0);
		break;
	default:
		usleep(random_below(500));
	}
}

TEST(reused_numbers_are_left_alone, each_mode)
{
	struct peer *remote = remote_spawn(OPTIONS());
	struct usage before;

	for (long round = 0; round < test_rounds(12); round++) {
		struct endpoint *ep = endpoint_open(OPTIONS(.channel = true));
		struct bait bait;

		note("round %ld", round);
		remote_connect(ep, remote);
		CHECK_CARRIES_DATA(ep, ep->buffer.mr);
		CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
		for (int i = 0; i < 8; i++)
			post_recv(ep, 0, 0, 16 * KIB);
		if (random_below(2))
			remote_call(ep, start_stream, NULL);

		bait = take_every_number(remote->socket);
		for (int steps = random_below(40); steps; steps--)
			use_at_random(ep);
		/* This destroys the rest. libibverbs itself would close the channel's number. */
		CHECK_OK(ibv_close_device(ep->context));
		check_bait(bait);
		CHECK_GUARDS(&ep->buffer);
		WAIT_UNTIL(usage_of(getpid()).threads == 1);
		if (!round)
			before = usage_of(getpid());
	}
	CHECK_EQ(usage_of(getpid()).descriptors, before.descriptors);
}

/* Eight time-outs take half a second. */
#define IMPATIENT OPTIONS(.timeout = 14)

TEST(the_connections_of_such_a_program_fail, mapped, udp)
{
	struct endpoint *ep = with_remote(IMPATIENT);
	struct bait bait;

	post_recv(ep, 1, 0, KIB);
	bait = take_every_number(ep->peer->socket);
	EXPECT_WC(ep->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	REMOTE_GETS(IBV_WC_RETRY_EXC_ERR, ep, IBV_WR_SEND);
	endpoint_close(ep);
	check_bait(bait);
}

TEST(closing_only_the_port_is_noticed, udp)
{
	struct endpoint *ep = with_remote(IMPATIENT);

	for (int fd = 3; fd < TOP; fd++) {
		int protocol = 0;
		socklen_t size = sizeof(protocol);

		if (!getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) &&
		    protocol == IPPROTO_UDP)
			CHECK_OK(close(fd));
	}
	REMOTE_GETS(IBV_WC_RETRY_EXC_ERR, ep, IBV_WR_RDMA_WRITE);
	EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_QP_FATAL);
	EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_DEVICE_FATAL);
}

static uint64_t deregister(struct endpoint *ep, const struct request *unused)
{
	return ibv_dereg_mr(ep->buffer.mr);
}

static struct endpoint *copier;
static bool was_deregistered;

/* Runs in the middle of a copy into the remote's region. */
static void close_them_meanwhile(int signal)
{
	take_every_number(copier->peer->socket);
	remote_start(copier, deregister, NULL);
	was_deregistered = is_readable(copier->peer->socket, 10 * QUIET_MS);
	protect_unseen(copier->buffer.data, copier->buffer.size, PROT_READ);
}

TEST(a_copy_that_is_under_way_is_still_waited_for, mapped)
{
	copier = with_remote(OPTIONS());
	post_op(copier, IBV_WR_RDMA_WRITE, 1, 0, copier->buffer.size);
	EXPECT_SUCCESS(copier->send_cq, 1);

	signal(SIGSEGV, close_them_meanwhile);
	protect_unseen(copier->buffer.data, copier->buffer.size, PROT_NONE);
	post_op(copier, IBV_WR_RDMA_WRITE, 2, 0, copier->buffer.size);
	CHECK(!was_deregistered);
	CHECK_OK(remote_result(copier));
}

TEST(the_device_closes_although_the_service_is_dead_too)
{
	struct ibv_context *context = open_device();
	struct bait bait;

	CHECK_OK(kill(service_pid(), SIGKILL));
	EXPECT_ASYNC_EVENT(context, IBV_EVENT_DEVICE_FATAL);
	sleep_ms(QUIET_MS);
	bait = take_every_number(-1);
	CHECK_OK(ibv_close_device(context));
	endpoint_close(endpoint_open(OPTIONS()));
	check_bait(bait);
}

TEST(a_forked_child_can_close_them_all)
{
	struct endpoint *ep = with_remote(OPTIONS());
	pid_t child = fork_bound();
	int status;

	if (!child) {
		struct bait bait = take_every_number(-1);

		CHECK_REFUSED(ibv_alloc_pd(ep->context), EBADF);
		CHECK_OK(ibv_close_device(ep->context));
		endpoint_close(endpoint_open(OPTIONS()));
		check_bait(bait);
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && !status);
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
}

/* A daemon would write to them, or put /dev/null there. */
TEST(closed_standard_descriptors_stay_free, mapped, udp)
{
	struct peer *remote = remote_spawn(OPTIONS());
	int errors = dup(STDERR_FILENO), taken = 0;
	struct endpoint *ep;

	CHECK_OK(close_range(0, 2, 0));
	ep = endpoint_open(OPTIONS(.channel = true));
	remote_connect(ep, remote);
	for (int fd = 0; fd <= 2; fd++)
		taken += fcntl(fd, F_GETFD) >= 0;
	CHECK_EQ(dup2(errors, STDERR_FILENO), STDERR_FILENO);
	CHECK_EQ(taken, 0);
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
}

static uint64_t become_another_program(struct endpoint *ep, const struct request *unused)
{
	return execlp("sh", "sh", "-c", "ibv_devinfo >/dev/null && exec sleep 60", NULL);
}

TEST(a_peer_that_execs_has_left)
{
	struct endpoint *ep = with_remote(IMPATIENT);
	char path[64], name[16] = "";

	remote_start(ep, become_another_program, NULL);
	snprintf(path, sizeof(path), "/proc/%d/comm", ep->peer->pid);
	for (uint64_t start = now_ns(); strcmp(name, "sleep\n");) {
		FILE *file = MUST(fopen(path, "r"));

		MUST(fgets(name, sizeof(name), file));
		fclose(file);
		keep_waiting(HERE, "the new program has used the device", start);
	}
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, KIB);
	EXPECT_WC(ep->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
	peer_kill(ep->peer);
	endpoint_close(ep);
}
