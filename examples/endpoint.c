/* The ordinary verbs set-up that the examples share. Only open_softhca() is special to softhca. */
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "endpoint.h"

#define PORT 1

void check(int error, const char *call)
{
	if (error)
		errx(1, "%s: %s", call, strerror(error));
}

void *check_new(void *object, const char *call)
{
	if (!object)
		err(1, "%s", call);
	return object;
}

struct ibv_context *open_softhca(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	for (struct ibv_device **device = list; device && *device; device++) {
		if (softhcadv_is_supported(*device)) {
			struct ibv_context *context = ibv_open_device(*device);

			check_new(context, "ibv_open_device");
			ibv_free_device_list(list);
			return context;
		}
	}
	errx(1, "no softhca device: start this program with `softhca run --`");
}

void endpoint_init(struct endpoint *endpoint, struct ibv_cq *cq, void *buffer, size_t size)
{
	struct ibv_pd *pd = check_new(ibv_alloc_pd(cq->context), "ibv_alloc_pd");
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = QUEUE_DEPTH, .max_send_sge = 1,
			 .max_recv_wr = QUEUE_DEPTH, .max_recv_sge = 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
	};
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

	endpoint->mr = check_new(ibv_reg_mr(pd, buffer, size, access), "ibv_reg_mr");
	endpoint->qp = check_new(ibv_create_qp_ex(cq->context, &attr), "ibv_create_qp_ex");
	endpoint->qp_ex = ibv_qp_to_qp_ex(endpoint->qp);
	endpoint->address = (struct address){
		.buffer = (uintptr_t)buffer,
		.rkey = endpoint->mr->rkey,
		.qp_num = endpoint->qp->qp_num,
	};
	if (ibv_query_gid(cq->context, PORT, 0, &endpoint->address.gid))
		err(1, "ibv_query_gid");
}

void endpoint_connect(struct endpoint *endpoint, const struct address *peer)
{
	static const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_qp_attr attr = {
		.port_num = PORT,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.ah_attr = { .is_global = 1, .port_num = PORT,
			     .grh = { .dgid = peer->gid, .hop_limit = 64 } },
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_num,
		.min_rnr_timer = 12,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		check(ibv_modify_qp(endpoint->qp, &attr, IBV_QP_STATE | masks[attr.qp_state]),
		      "ibv_modify_qp");
}

static void swap(int sock, const void *ours, void *theirs, ssize_t size)
{
	if (send(sock, ours, size, MSG_NOSIGNAL) != size ||
	    recv(sock, theirs, size, MSG_WAITALL) != size)
		errx(1, "the peer has gone");
}

struct address endpoint_connect_over(struct endpoint *endpoint, int sock)
{
	struct address peer;

	swap(sock, &endpoint->address, &peer, sizeof(peer));
	endpoint_connect(endpoint, &peer);
	meet_peer(sock);
	return peer;
}

pid_t fork_peer(int *sock)
{
	int ends[2];
	pid_t child;

	if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
		err(1, "socketpair");
	child = fork();
	if (child < 0)
		err(1, "fork");
	*sock = ends[child == 0];
	close(ends[child != 0]);
	return child;
}

void meet_peer(int sock)
{
	char byte = 0;

	swap(sock, &byte, &byte, 1);
}

void exit_with_peer(pid_t child, int sock)
{
	int status = 0;

	meet_peer(sock);
	if (child && waitpid(child, &status, 0) != child)
		err(1, "waitpid");
	exit(status != 0);
}

void wait_for_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;

	do
		count = ibv_poll_cq(cq, 1, &wc);
	while (count == 0);
	if (count < 0)
		errx(1, "ibv_poll_cq failed");
	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "completion failed: %s", ibv_wc_status_str(wc.status));
}
