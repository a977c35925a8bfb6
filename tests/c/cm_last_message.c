/* The last message completes before DISCONNECTED, whichever thread is held up. */
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "cm.h"
#include "support/usage.h"

MODES(packets);

/* Gives `id` a QP whose CQ is armed. With `parent`, that allocates the CQ. */
static struct ibv_cq *add_armed_qp(struct rdma_cm_id *id, struct ibv_pd *parent)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = 4, .channel = MUST(ibv_create_comp_channel(id->verbs)),
		.comp_mask = parent ? IBV_CQ_INIT_ATTR_MASK_PD : 0, .parent_domain = parent
	};
	struct ibv_cq *cq = ibv_cq_ex_to_cq(MUST(ibv_create_cq_ex(id->verbs, &attr)));

	CHECK_OK(ibv_req_notify_cq(cq, 0));
	add_qp(id, cq);
	return cq;
}

static void send_and_hear_of_the_end(struct rdma_cm_id *id, struct ibv_cq *cq, struct peer *peer,
				     void (*send)(struct rdma_cm_id *id))
{
	struct ibv_wc wc;
	bool has_event;
	int found;

	CHECK_OK(rdma_connect(id, NULL));
	EXPECT_EVENT(id, ESTABLISHED, 0);
	peer_sync(peer);
	peer_sync(peer);
	send(id);
	EXPECT_EVENT(id, DISCONNECTED, 0);
	has_event = is_readable(cq->channel->fd, 0);
	found = ibv_poll_cq(cq, 1, &wc);
	peer_sync(peer);
	CHECK(has_event);
	CHECK_EQ(found, 1);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
}

static void stop_thread(pid_t thread)
{
	/* Once it has settled, it holds no lock. */
	sleep_ms(5 * QUIET_MS);
	WAIT_UNTIL(is_asleep(thread));
	CHECK_OK(ptrace(PTRACE_SEIZE, thread, NULL, NULL));
	CHECK_OK(ptrace(PTRACE_INTERRUPT, thread, NULL, NULL));
	CHECK_EQ(waitpid(thread, NULL, __WALL), thread);
}

/* Takes one message and ends the connection, with a thread of the peer held up if one is given. */
static void receive_and_leave(struct rdma_cm_id *listener, struct peer *peer, pid_t thread)
{
	struct rdma_cm_id *id = EXPECT_EVENT(listener, CONNECT_REQUEST, 0).cm.id;

	add_qp(id, NULL);
	CHECK_OK(rdma_post_recvv(id, NULL, NULL, 0));
	CHECK_OK(rdma_accept(id, NULL));
	EXPECT_EVENT(id, ESTABLISHED, 0);
	peer_sync(peer);
	if (thread)
		stop_thread(thread);
	peer_sync(peer);
	EXPECT_SUCCESS(id->recv_cq, 0);
	if (thread) {
		CHECK_OK(rdma_disconnect(id));
		sleep_ms(10 * QUIET_MS);
		CHECK_OK(ptrace(PTRACE_DETACH, thread, NULL, NULL));
	} else {
		rdma_destroy_event_channel(id->channel);
	}
	peer_sync(peer);
}

static void send_nothing(struct rdma_cm_id *id)
{
	CHECK_OK(rdma_post_sendv(id, NULL, NULL, 0, 0));
}

/* In a process that has started no thread itself. */
static pid_t progress_thread(void)
{
	DIR *threads = MUST(opendir("/proc/self/task"));
	pid_t thread;

	do
		thread = atoi(((struct dirent *)MUST(readdir(threads)))->d_name);
	while (!thread || thread == getpid());
	closedir(threads);
	return thread;
}

TEST(a_send_completes_before_the_disconnection_though_its_ack_is_unread)
{
	struct peer *peer = peer_fork();
	struct rdma_cm_id *id = listen_on(LOOPBACK, RDMA_PS_TCP, 1);
	int port = peer_swap(peer, port_of(id));
	struct ibv_cq *cq;

	if (peer->is_child)
		return receive_and_leave(id, peer, peer_swap(peer, 0));
	id = resolved_id(LOOPBACK, port);
	cq = add_armed_qp(id, NULL);
	peer_swap(peer, progress_thread());
	send_and_hear_of_the_end(id, cq, peer, send_nothing);
}

/* Destroying an id leaves its QP alone, as disconnecting does for a QP that the program manages. */
TEST(a_message_is_acknowledged_before_its_receiver_disconnects)
{
	struct peer *peer = peer_fork();
	struct rdma_cm_id *id = listen_on(LOOPBACK, RDMA_PS_TCP, 1);
	int port = peer_swap(peer, port_of(id)), found;
	struct ibv_wc wc;
	bool is_early;
	pid_t thread;

	if (!peer->is_child) {
		id = EXPECT_EVENT(id, CONNECT_REQUEST, 0).cm.id;
		add_qp(id, NULL);
		CHECK_OK(rdma_post_recvv(id, NULL, NULL, 0));
		CHECK_OK(rdma_accept(id, NULL));
		peer_swap(peer, progress_thread());
		peer_sync(peer);
		CHECK_OK(rdma_destroy_id(id));
		return peer_sync(peer);
	}
	id = resolved_id(LOOPBACK, port);
	add_qp(id, NULL);
	CHECK_OK(rdma_connect(id, NULL));
	EXPECT_EVENT(id, ESTABLISHED, 0);
	stop_thread(thread = peer_swap(peer, 0));
	send_nothing(id);
	peer_sync(peer);
	/* The thread is held up for a while, or until the test is decided. */
	is_early = is_readable(id->channel->fd, 10 * QUIET_MS);
	CHECK(is_early || !ptrace(PTRACE_DETACH, thread, NULL, NULL));
	EXPECT_EVENT(id, DISCONNECTED, 0);
	found = ibv_poll_cq(id->send_cq, 1, &wc);
	CHECK(!is_early || !ptrace(PTRACE_DETACH, thread, NULL, NULL));
	peer_sync(peer);
	CHECK_EQ(found, 1);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
}

static void *cq_memory;
#define CQ_MEMORY (64 << 10)

static void *allocate(struct ibv_pd *pd, void *context, size_t size, size_t alignment,
		      uint64_t type)
{
	CHECK(!cq_memory && size <= CQ_MEMORY);
	return cq_memory = mmap(NULL, CQ_MEMORY, PROT_READ | PROT_WRITE,
				MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void release(struct ibv_pd *pd, void *context, void *memory, uint64_t type)
{
}

static void stall(int signal)
{
	sleep_ms(10 * QUIET_MS);
	CHECK_OK(mprotect(cq_memory, CQ_MEMORY, PROT_READ | PROT_WRITE));
}

static void *send_in_thread(void *id)
{
	send_nothing(id);
	return NULL;
}

/* The thread stalls when it has delivered the message, and comes to write the completion. */
static void send_slowly(struct rdma_cm_id *id)
{
	pthread_t thread;

	signal(SIGSEGV, stall);
	CHECK_OK(mprotect(cq_memory, CQ_MEMORY, PROT_READ));
	CHECK_OK(pthread_create(&thread, NULL, send_in_thread, id));
}

TEST(a_send_completes_before_the_disconnection_though_its_thread_is_slow, once)
{
	struct ibv_parent_domain_init_attr attr = {
		.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS, .alloc = allocate, .free = release
	};
	struct peer *peer = peer_fork();
	struct rdma_cm_id *id = listen_on(LOOPBACK, RDMA_PS_TCP, 1);
	int port = peer_swap(peer, port_of(id));
	struct ibv_cq *cq;

	if (peer->is_child)
		return receive_and_leave(id, peer, 0);
	id = resolved_id(LOOPBACK, port);
	attr.pd = id->pd;
	cq = add_armed_qp(id, MUST(ibv_alloc_parent_domain(id->verbs, &attr)));
	send_and_hear_of_the_end(id, cq, peer, send_slowly);
}
