/*
 * A ping-pong between the two ranks of a job, over reliable unconnected queue pairs. Rank 0 makes
 * the job, fills in its address table and hands it to rank 1 as a descriptor, as a launcher would.
 * After that a rank is all that either needs to know of the other.
 */
#include <endian.h>
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ru_endpoint.h"

#define JOB_ID 42
#define RANKS 2
#define ROUNDS 200
#define SIZE 6000
/* These numbers are relative: any other job may use them too. */
#define QP_NUM(rank) (0x100 + (rank))

static struct ru_endpoint endpoint;
static struct ibv_mr *mr;
static struct {
	uint8_t incoming[SIZE];
	uint8_t outgoing[SIZE];
} buffers;

/* Sends fd over sock or, if fd is -1, receives one. Returns the descriptor. */
static int pass_descriptor(int sock, int fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = { 0 };
	char byte = 0;
	struct iovec data = { &byte, 1 };
	struct msghdr message = { .msg_iov = &data, .msg_iovlen = 1,
				  .msg_control = control, .msg_controllen = sizeof(control) };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);

	header->cmsg_level = SOL_SOCKET;
	header->cmsg_type = SCM_RIGHTS;
	header->cmsg_len = CMSG_LEN(sizeof(fd));
	memcpy(CMSG_DATA(header), &fd, sizeof(fd));
	if ((fd < 0 ? recvmsg(sock, &message, 0) : sendmsg(sock, &message, MSG_NOSIGNAL)) != 1)
		errx(1, "the peer has gone");
	memcpy(&fd, CMSG_DATA(header), sizeof(fd));
	return fd;
}

static struct softhcadv_job *start_job(struct ibv_context *context, int sock)
{
	struct softhcadv_job_attr attr = {
		.comp_mask = SOFTHCADV_JOB_ATTR_ID | SOFTHCADV_JOB_ATTR_MAX_ADDR_ENTRIES,
		.id = JOB_ID,
		.max_addr_entries = RANKS,
	};
	struct softhcadv_job *job = check_new(softhcadv_alloc_job(context, &attr),
					      "softhcadv_alloc_job");
	int fd;

	/* The queue pairs need not exist yet, as their numbers are chosen. */
	for (uint32_t rank = 0; rank < RANKS; rank++) {
		struct softhcadv_ah_attr address = local_address(context, QP_NUM(rank));

		check(softhcadv_insert_addr(job, &address, rank), "softhcadv_insert_addr");
	}
	check(softhcadv_export_job(job, &fd), "softhcadv_export_job");
	close(pass_descriptor(sock, fd));
	return job;
}

static struct softhcadv_job *join_job(struct ibv_context *context, int sock)
{
	int fd = pass_descriptor(sock, -1);
	struct softhcadv_job *job = check_new(softhcadv_import_job(context, fd),
					      "softhcadv_import_job");

	close(fd);
	return job;
}

/* The immediate data of a message, which needs all 64 bits. */
static uint64_t tag_of(uint32_t rank, int round)
{
	return (uint64_t)round << 40 | rank;
}

static uint8_t byte_of(uint32_t rank, int round, int at)
{
	return (at + round) % 251 + rank;
}

static void post_receive(void)
{
	struct ibv_sge sge = { (uintptr_t)buffers.incoming, SIZE, mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	check(ibv_post_recv(endpoint.qp, &wr, &bad), "ibv_post_recv");
}

static void send_message(uint32_t from, uint32_t to, int round)
{
	struct ibv_qp_ex *qp = endpoint.qp_ex;

	for (int at = 0; at < SIZE; at++)
		buffers.outgoing[at] = byte_of(from, round, at);
	ibv_wr_start(qp);
	softhcadv_wr_send_imm64(qp, htobe64(tag_of(from, round)));
	/* With no address handle, the peer is an entry of the job's table. */
	softhcadv_wr_set_ru_addr(qp, NULL, to);
	ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)buffers.outgoing, SIZE);
	check(ibv_wr_complete(qp), "ibv_wr_complete");
	wait_for_completion(endpoint.send_cq);
}

static void receive_message(uint32_t from, int round)
{
	struct arrival arrival = wait_for_arrival(&endpoint);

	if (arrival.job_id != JOB_ID || arrival.src_id != from || arrival.length != SIZE ||
	    arrival.immediate != tag_of(from, round))
		errx(1, "round %d: the completion is wrong", round);
	for (int at = 0; at < SIZE; at++)
		if (buffers.incoming[at] != byte_of(from, round, at))
			errx(1, "round %d: byte %d is wrong", round, at);
	post_receive();
}

int main(void)
{
	int sock;
	pid_t child = fork_peer(&sock);
	uint32_t rank = child ? 0 : 1, peer = 1 - rank;
	struct ibv_context *context = open_softhca();
	struct softhcadv_job *job = rank == 0 ? start_job(context, sock) : join_job(context, sock);

	ru_endpoint_init(&endpoint, context, job, QP_NUM(rank), rank);
	mr = check_new(ibv_reg_mr(endpoint.pd, &buffers, sizeof(buffers), IBV_ACCESS_LOCAL_WRITE),
		       "ibv_reg_mr");
	post_receive();
	/* A request for a queue pair that is not there yet would fail. */
	meet_peer(sock);

	for (int round = 1; round <= ROUNDS; round++) {
		if (rank == 0) {
			send_message(rank, peer, round);
			receive_message(peer, round);
		} else {
			receive_message(peer, round);
			send_message(rank, peer, round);
		}
	}

	if (child)
		printf("job %d: %d round trips of %d bytes, all checked\n", JOB_ID, ROUNDS, SIZE);
	exit_with_peer(child, sock);
}
