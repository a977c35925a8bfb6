/*
 * What the examples share: the ordinary verbs set-up for one end of an RC connection.
 * Each function prints a message and exits if it fails.
 */
#ifndef ENDPOINT_H
#define ENDPOINT_H

#include <infiniband/softhcadv.h>
#include <infiniband/verbs.h>

#define QUEUE_DEPTH 128

/* What a peer must know to connect to an endpoint and write to its buffer. */
struct address {
	union ibv_gid gid;
	uint64_t buffer;
	uint32_t rkey;
	uint32_t qp_num;
};

struct endpoint {
	struct ibv_mr *mr;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qp_ex;
	struct address address;
};

/* Exits if a call that returns an errno has failed. */
void check(int error, const char *call);

/* Exits if a call that returns an object has failed. Returns the object. */
void *check_new(void *object, const char *call);

/* Opens the first softhca device. */
struct ibv_context *open_softhca(void);

/* Registers the buffer for remote writes, and makes a queue pair that completes to cq. */
void endpoint_init(struct endpoint *endpoint, struct ibv_cq *cq, void *buffer, size_t size);

/* Brings the queue pair to RTS. */
void endpoint_connect(struct endpoint *endpoint, const struct address *peer);

/* Swaps addresses with the process at the other end of sock, and connects to it. */
struct address endpoint_connect_over(struct endpoint *endpoint, int sock);

/* Forks, and gives each process one end of a socket. Returns what fork() did. */
pid_t fork_peer(int *sock);

/* Returns once the process at the other end of sock has called this too. */
void meet_peer(int sock);

/* Ends both processes of fork_peer(). The parent fails if the child did. */
_Noreturn void exit_with_peer(pid_t child, int sock);

/* Polls until one successful completion has come. */
void wait_for_completion(struct ibv_cq *cq);

#endif
