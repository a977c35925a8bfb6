/* The remote's loop and usual tasks. A task is sent as a pointer: both sides share addresses. */
#include <sys/socket.h>

#include "filter.h"
#include "remote.h"

struct order {
	remote_task *task;
	struct request request;
};

static void __attribute__((noreturn)) serve(struct peer *parent, const struct options *options)
{
	struct endpoint *ep = endpoint_open(options);
	struct order order;

	ep->peer = parent;
	while (recv(parent->socket, &order, sizeof(order), MSG_WAITALL) == sizeof(order)) {
		uint64_t result = order.task(ep, &order.request);

		peer_send(parent, &result, sizeof(result));
	}
	_exit(0);
}

struct peer *remote_spawn(const struct options *options)
{
	struct peer *remote = MUST(malloc(sizeof(*remote)));

	*remote = peer_start();
	if (!remote->is_child)
		serve(remote, options);
	return remote;
}

void remote_start(struct endpoint *ep, remote_task *task, const struct request *request)
{
	struct order order = { .task = task };

	if (request)
		order.request = *request;
	peer_send(ep->peer, &order, sizeof(order));
}

uint64_t remote_result(struct endpoint *ep)
{
	uint64_t result;

	peer_recv(ep->peer, &result, sizeof(result));
	return result;
}

uint64_t remote_call(struct endpoint *ep, remote_task *task, const struct request *request)
{
	remote_start(ep, task, request);
	return remote_result(ep);
}

static uint64_t connect_back(struct endpoint *ep, const struct request *unused)
{
	endpoint_connect(ep, ep->peer);
	return 0;
}

void remote_connect(struct endpoint *ep, struct peer *remote)
{
	ep->peer = remote;
	remote_start(ep, connect_back, NULL);
	endpoint_connect(ep, remote);
	remote_result(ep);
}

struct endpoint *with_remote(const struct options *options)
{
	struct peer *remote = remote_spawn(options);
	struct endpoint *ep = endpoint_open(options);

	remote_connect(ep, remote);
	return ep;
}

uint64_t perform(struct endpoint *ep, const struct request *request)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, request->length);
	struct ibv_send_wr wr = make_wr(ep, request->opcode, 0, &sge, 0);
	bool reads = request->opcode == IBV_WR_RDMA_READ;
	enum ibv_wc_status status;

	CHECK_LE(request->length, ep->buffer.size);
	if (ep->qp->qp_type == IBV_QPT_UD) {
		wr.wr.ud.remote_qkey = request->qkey ?: QKEY;
	} else if (is_atomic(request->opcode)) {
		wr.wr.atomic.remote_addr = request->addr;
		wr.wr.atomic.rkey = request->rkey;
		wr.wr.atomic.compare_add = request->seed;
	} else {
		wr.wr.rdma.remote_addr = request->addr;
		wr.wr.rdma.rkey = request->rkey;
	}
	if (request->opcode == IBV_WR_SEND_WITH_INV)
		wr.invalidate_rkey = request->rkey;
	wr.qp_type.xrc.remote_srqn = request->srqn;

	if (reads)
		memset(ep->buffer.data, BLANK, request->length);
	else
		fill_pattern(ep->buffer.data, request->length, request->seed);
	CHECK_OK(post_wr(ep->qp, &wr));
	status = WAIT_WC(ep->send_cq).status;
	if (reads && status == IBV_WC_SUCCESS)
		CHECK_PATTERN(ep->buffer.data, request->length, request->seed);
	return status;
}

static uint64_t filter_copies(uint32_t action)
{
	filter_call(SYS_process_vm_readv, action);
	filter_call(SYS_process_vm_writev, action);
	return 0;
}

uint64_t forbid_copies(struct endpoint *ep, const struct request *unused)
{
	return filter_copies(SECCOMP_RET_KILL_PROCESS);
}

uint64_t deny_copies(struct endpoint *ep, const struct request *unused)
{
	return filter_copies(SECCOMP_RET_ERRNO | EPERM);
}

void remote_gets(const char *where, enum ibv_wc_status status, struct endpoint *ep,
		 const struct request *request)
{
	enum ibv_wc_status seen = remote_call(ep, perform, request);

	if (seen != status)
		fail_at(where, "the remote's opcode %d gave \"%s\", wanted \"%s\"", request->opcode,
			ibv_wc_status_str(seen), ibv_wc_status_str(status));
}

void remote_is_denied(const char *where, struct endpoint *ep, const struct request *request)
{
	remote_gets(where, IBV_WC_REM_ACCESS_ERR, ep, request);
	expect_async_event(where, ep->context, IBV_EVENT_QP_ACCESS_ERR);
	remote_connect(ep, ep->peer);
}

void check_reaches(const char *where, struct endpoint *ep, uint64_t addr, uint32_t rkey,
		   void *memory, size_t length)
{
	static uint64_t seed = 1000;

	remote_gets(where, IBV_WC_SUCCESS, ep,
		    REQUEST(IBV_WR_RDMA_WRITE, addr, rkey, length, ++seed));
	check_pattern(where, memory, length, seed);
	fill_pattern(memory, length, ++seed);
	remote_gets(where, IBV_WC_SUCCESS, ep, REQUEST(IBV_WR_RDMA_READ, addr, rkey, length, seed));
}

void check_carries_data(const char *where, struct endpoint *ep, const struct ibv_mr *mr)
{
	check_reaches(where, ep, (uintptr_t)mr->addr, mr->rkey, mr->addr, mr->length);
}
