/* The processes of a case, and the messages between them. */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "peer.h"
#include "wait.h"

#define MAX_PEERS 512

/* A parent's children, or a child's parent. A killed child has pid 0. */
static struct peer peers[MAX_PEERS];
static size_t peer_count;

pid_t fork_bound(void)
{
	pid_t parent = getpid();
	pid_t child = fork();

	CHECK_GE(child, 0);
	if (!child) {
		CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
		CHECK_EQ(getppid(), parent);
	}
	return child;
}

static int meet(const char *path, bool first)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	int own = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), accepted;

	strncpy(name.sun_path, path, sizeof(name.sun_path) - 1);
	if (!first) {
		WAIT_UNTIL(!connect(own, (struct sockaddr *)&name, sizeof(name)));
		return own;
	}
	CHECK_OK(bind(own, (struct sockaddr *)&name, sizeof(name)));
	CHECK_OK(listen(own, 1));
	accepted = accept4(own, NULL, NULL, SOCK_CLOEXEC);
	CHECK_GE(accepted, 0);
	CHECK_OK(unlink(path));
	close(own);
	return accepted;
}

struct peer peer_start(void)
{
	static bool met;
	const char *as_first = getenv("MEET_AS_FIRST"), *as_second = getenv("MEET_AS_SECOND");
	int ends[2];
	pid_t child;

	if (!met && (as_first || as_second)) {
		met = true;
		return (struct peer){ 0, meet(as_first ?: as_second, as_first), as_first, true };
	}
	CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
	child = fork_bound();
	close(ends[child ? 1 : 0]);
	if (child)
		return (struct peer){ child, ends[0], true };
	return (struct peer){ getppid(), ends[1], false };
}

struct peer *peer_fork(void)
{
	struct peer peer = peer_start();

	CHECK(peer_count < MAX_PEERS);
	while (!peer.is_child && peer_count)
		close(peers[--peer_count].socket);
	peers[peer_count] = peer;
	return &peers[peer_count++];
}

static int wait_for(struct peer *child, int options)
{
	int status;

	CHECK(child->is_child);
	CHECK_EQ(TEMP_FAILURE_RETRY(waitpid(child->pid, &status, options)), child->pid);
	return status;
}

static void check_exit(struct peer *child)
{
	int status = wait_for(child, 0);

	if (WIFSIGNALED(status))
		FAIL("process %d died: %s", child->pid, strsignal(WTERMSIG(status)));
	if (WEXITSTATUS(status))
		FAIL("process %d failed", child->pid);
}

static void __attribute__((noreturn)) lost(struct peer *peer)
{
	shutdown(peer->socket, SHUT_RDWR);
	if (peer->is_child && !peer->apart)
		check_exit(peer);
	FAIL("process %d left early", peer->pid);
}

void peer_send(struct peer *peer, const void *data, size_t size)
{
	if (TEMP_FAILURE_RETRY(send(peer->socket, data, size, MSG_NOSIGNAL)) != (ssize_t)size)
		lost(peer);
}

void peer_recv(struct peer *peer, void *data, size_t size)
{
	if (TEMP_FAILURE_RETRY(recv(peer->socket, data, size, MSG_WAITALL)) != (ssize_t)size)
		lost(peer);
}

uint64_t peer_swap(struct peer *peer, uint64_t mine)
{
	uint64_t theirs;

	peer_send(peer, &mine, sizeof(mine));
	peer_recv(peer, &theirs, sizeof(theirs));
	return theirs;
}

void peer_sync(struct peer *peer)
{
	peer_swap(peer, 0);
}

static int signal_and_wait(struct peer *child, int signal, int options)
{
	CHECK(child->is_child && child->pid);
	CHECK_OK(kill(child->pid, signal));
	return wait_for(child, options);
}

void peer_stop(struct peer *child)
{
	int status = signal_and_wait(child, SIGSTOP, WUNTRACED);

	CHECK(WIFSTOPPED(status));
}

void peer_continue(struct peer *child)
{
	int status = signal_and_wait(child, SIGCONT, WCONTINUED);

	CHECK(WIFCONTINUED(status));
}

void peer_kill(struct peer *child)
{
	int status = signal_and_wait(child, SIGKILL, 0);

	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
	child->pid = 0;
}

static void wait_for_hangup(struct peer *peer)
{
	char unread;

	if (TEMP_FAILURE_RETRY(recv(peer->socket, &unread, 1, 0)) > 0)
		FAIL("process %d sent a message that the case never read", peer->pid);
}

void peers_finish(void)
{
	if (peer_count && !peers[0].is_child)
		shutdown(peers[0].socket, SHUT_WR);
	for (size_t i = 0; i < peer_count; i++)
		if (peers[i].pid || peers[i].apart)
			wait_for_hangup(&peers[i]);
	for (size_t i = 0; i < peer_count; i++) {
		shutdown(peers[i].socket, SHUT_WR);
		if (peers[i].is_child && peers[i].pid)
			check_exit(&peers[i]);
	}
}
