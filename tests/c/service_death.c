/* The service is killed at random moments. */
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>

#include "support/remote.h"
#include "support/rounds.h"
#include "support/srq.h"
#include "support/usage.h"

/* Kills the present service from another process, within `most_us`. */
static pid_t start_killer(int most_us)
{
	pid_t service = service_pid(), killer;
	int delay_us = random_below(most_us);

	killer = fork_bound();
	if (!killer) {
		usleep(delay_us);
		_exit(kill(service, SIGKILL));
	}
	return killer;
}

static void reap(pid_t child)
{
	int status;

	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(status, 0);
}

#define WORKS_OR_GIVES_EIO(succeeded)                 \
	({                                            \
		bool worked_ = (succeeded);           \
		CHECK(worked_ || errno == EIO);       \
		worked_;                              \
	})

/* One of the calls that need the service. Whatever it makes must be possible to destroy. */
static void ask_the_service(struct endpoint *ep, struct ibv_qp *datagram_qp)
{
	static const union ibv_gid group = { .raw = { 0xff, 0x0e, [15] = 1 } };
	struct ibv_xrcd_init_attr domain = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = -1,
		.oflags = O_CREAT,
	};
	struct ibv_qp_init_attr_ex shared = { .qp_type = IBV_QPT_XRC_RECV,
					      .comp_mask = IBV_QP_INIT_ATTR_XRCD };
	struct ibv_context *context;
	struct ibv_port_attr port;
	struct ibv_qp *qp;

	switch (random_below(4)) {
	case 0:
		WORKS_OR_GIVES_EIO(!ibv_query_port(ep->context, PORT, &port));
		break;
	case 1:
		if (WORKS_OR_GIVES_EIO(context = ibv_open_device(ep->context->device)))
			CHECK_OK(ibv_close_device(context));
		break;
	case 2:
		if (WORKS_OR_GIVES_EIO(!ibv_attach_mcast(datagram_qp, &group, 0)))
			CHECK_OK(ibv_detach_mcast(datagram_qp, &group, 0));
		break;
	default:
		if (!WORKS_OR_GIVES_EIO(shared.xrcd = ibv_open_xrcd(ep->context, &domain)))
			break;
		if (WORKS_OR_GIVES_EIO(qp = ibv_create_qp_ex(ep->context, &shared)))
			CHECK_OK(ibv_destroy_qp(qp));
		CHECK_OK(ibv_close_xrcd(shared.xrcd));
	}
}

static void check_new_programs_work(void)
{
	pid_t child = fork_bound();
	struct endpoint *ep;

	if (child)
		return reap(child);
	ep = with_remote(OPTIONS());
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
	peer_kill(ep->peer);
	_exit(0);
}

TEST(programs_hear_of_it_and_new_ones_start, each_mode)
{
	bool uses_the_port = getenv("SOFTHCA_ADDR") && *getenv("SOFTHCA_ADDR");

	for (long round = 0; round < test_rounds(3); round++) {
		struct endpoint *ep = with_remote(OPTIONS());
		struct endpoint *datagrams = endpoint_open(OPTIONS(.type = IBV_QPT_UD));
		pid_t killer;

		note("round %ld", round);
		CHECK_CARRIES_DATA(ep, ep->buffer.mr);
		killer = start_killer(3000);
		for (uint64_t start = now_ns(); !is_readable(ep->context->async_fd, 0);) {
			ask_the_service(ep, datagrams->qp);
			keep_waiting(HERE, "DEVICE_FATAL", start);
		}
		reap(killer);
		EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_DEVICE_FATAL);
		for (int i = 0; i < 8; i++)
			ask_the_service(ep, datagrams->qp);

		check_new_programs_work();
		if (!uses_the_port)
			CHECK_CARRIES_DATA(ep, ep->buffer.mr);
		peer_kill(ep->peer);
		close(ep->peer->socket);
		endpoint_close(datagrams);
		endpoint_close(ep);
	}
}

TEST(opening_the_device_meanwhile_works_or_fails_cleanly)
{
	struct ibv_device *device = MUST(ibv_get_device_list(NULL))[0];
	struct usage before;

	CHECK_OK(ibv_close_device(open_device()));
	before = usage_of(getpid());
	for (long round = 0; round < test_rounds(10); round++) {
		pid_t killer = start_killer(2000);
		struct ibv_context *context;
		int status;

		note("round %ld", round);
		do {
			if (WORKS_OR_GIVES_EIO(context = ibv_open_device(device)))
				CHECK_OK(ibv_close_device(context));
		} while (!waitpid(killer, &status, WNOHANG));
		CHECK_EQ(status, 0);
		/* The service may still be dying. */
		WAIT_UNTIL(WORKS_OR_GIVES_EIO(context = ibv_open_device(device)));
		CHECK_OK(ibv_close_device(context));
	}
	check_flat(getpid(), before);
}
