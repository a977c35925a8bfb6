/* Splits a case into real processes, each joined to the first by a socket. */
#ifndef SUPPORT_PEER_H
#define SUPPORT_PEER_H

#include <sys/types.h>

#include "check.h"

/* The other process. */
struct peer {
	pid_t pid;
	int socket;
	/* True in the first process, false in the one that it forked. */
	bool is_child;
	/* True if it was started separately: see peer_start(). Its pid is then unknown. */
	bool apart;
};

/*
 * Returns in this process and in a new one. That is a fork, unless the harness has started the
 * case twice, on two hosts for instance: the first call in each copy then meets the other copy.
 */
struct peer peer_start(void);

/*
 * Like peer_start(). Call it again in the parent for more. Open the device afterwards. When the
 * case returns, each process waits for all the others, and the case passes only if all of them do.
 */
struct peer *peer_fork(void);

void peer_send(struct peer *peer, const void *data, size_t size);
void peer_recv(struct peer *peer, void *data, size_t size);

/* Gives `mine` to the peer, and returns the value that it gave. */
uint64_t peer_swap(struct peer *peer, uint64_t mine);

/* Returns once the peer has called it too. */
void peer_sync(struct peer *peer);

/* For the parent. Each returns once the child has stopped, been continued or died. */
void peer_stop(struct peer *child);
void peer_continue(struct peer *child);
void peer_kill(struct peer *child);

/* The wait at the end of a case. Only a program with its own main() needs to call it. */
void peers_finish(void);

/* fork(), with a child that is killed if its parent dies. */
pid_t fork_bound(void);

#endif
