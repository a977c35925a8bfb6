/* Peers that come and go, and a process whose first thread goes before the rest. */
#include <glob.h>
#include <pthread.h>

#include "support/pages.h"
#include "support/remote.h"

MODES(once, virtio);

#define CLIENTS 100

/* What a device may keep for the latest few clients. */
#define SLACK 16

static size_t open_descriptors(void)
{
	glob_t found;
	size_t count;

	CHECK_OK(glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &found));
	count = found.gl_pathc;
	globfree(&found);
	return count;
}

static uint64_t ask_once(struct endpoint *ep, const struct request *unused)
{
	endpoint_connect(ep, ep->peer);
	post_recv(ep, 1, 0, KIB);
	CHECK_OK(perform(ep, REQUEST(IBV_WR_SEND, .length = 100)));
	return EXPECT_SUCCESS(ep->recv_cq, 1).byte_len;
}

/* The server's QP stays in RTS throughout, so nothing tells it that a client is done. */
static void serve_one_client(struct endpoint *ep)
{
	ep->peer = remote_spawn(&ep->options);
	post_recv(ep, 1, 0, KIB);
	remote_start(ep, ask_once, NULL);
	exchange_addresses(ep, ep->peer);
	peer_sync(ep->peer);

	EXPECT_SUCCESS(ep->recv_cq, 1);
	post_op(ep, IBV_WR_SEND, 2, 0, 200);
	EXPECT_SUCCESS(ep->send_cq, 2);
	CHECK_EQ(remote_result(ep), GRH_SIZE + 200);
	peer_kill(ep->peer);
	close(ep->peer->socket);
}

TEST(ud_server_forgets_its_clients, each_mode)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.type = IBV_QPT_UD));
	size_t descriptors;

	ep->remote = endpoint_address(ep);
	bring_up(ep);
	serve_one_client(ep);
	descriptors = open_descriptors();
	for (int i = 0; i < CLIENTS; i++)
		serve_one_client(ep);
	WAIT_UNTIL(open_descriptors() <= descriptors + SLACK);
}

static pthread_t main_thread;
static pthread_barrier_t connected;

/* The process id then names a thread with no memory, for /proc/self and for a peer's copies. */
static void *outlive_main_thread(void *unused)
{
	struct endpoint *ep = with_remote(OPTIONS());

	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
	pthread_barrier_wait(&connected);
	CHECK_OK(pthread_join(main_thread, NULL));
	WAIT_UNTIL(!count_mappings(NULL, SIZE_MAX));

	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
	CHECK_CARRIES_DATA(ep, buffer_create(ep->pd, 8 * KIB, 0, ACCESS_ALL).mr);
	remote_connect(ep, remote_spawn(OPTIONS()));
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
	exit(0);
}

TEST(process_outlives_its_main_thread)
{
	pthread_t thread;

	/* In a child, since the harness takes a process without its main thread for dead. */
	if (peer_fork()->is_child)
		return;
	main_thread = pthread_self();
	CHECK_OK(pthread_barrier_init(&connected, NULL, 2));
	CHECK_OK(pthread_create(&thread, NULL, outlive_main_thread, NULL));
	pthread_barrier_wait(&connected);
	pthread_exit(NULL);
}
