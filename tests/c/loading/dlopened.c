/*
 * Loads libibverbs as NCCL does, with dlopen and RTLD_LOCAL, which hides it and the provider from
 * the preload. With "count" it prints the number of devices; with "send" it also uses the first.
 * With "reload" it does that several times, and unloads libibverbs in between.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "support/check.h"

#define VERB(name) ((typeof(&(name)))MUST(dlsym(library, #name)))

static void *library;

/* Brings up a UD queue pair, which needs the fewest attributes. */
static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_UD, .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 },
	};
	struct ibv_qp *qp = MUST(VERB(ibv_create_qp)(pd, &init));
	struct ibv_qp_attr attr = { .port_num = 1 };
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		CHECK_OK(VERB(ibv_modify_qp)(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
	return qp;
}

/* The completion channel and the GID are the parts that go through the preload. */
static void send_to_self(struct ibv_context *context)
{
	static struct {
		char sent[8];
		struct ibv_grh grh;
		char received[8];
	} data = { .sent = "hello" };
	struct ibv_comp_channel *channel = MUST(VERB(ibv_create_comp_channel)(context));
	struct ibv_cq *cq = MUST(VERB(ibv_create_cq)(context, 2, NULL, channel, 0)), *woken;
	struct ibv_pd *pd = MUST(VERB(ibv_alloc_pd)(context));
	struct ibv_mr *mr = MUST(VERB(ibv_reg_mr)(pd, &data, sizeof(data), IBV_ACCESS_LOCAL_WRITE));
	struct ibv_qp *qp = create_qp(pd, cq);
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 };
	struct ibv_sge from = { (uintptr_t)data.sent, sizeof(data.sent), mr->lkey };
	struct ibv_sge to = { (uintptr_t)&data.grh, sizeof(data) - sizeof(data.sent), mr->lkey };
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .sg_list = &from, .num_sge = 1 }, *bad_send;
	struct ibv_recv_wr recv = { .sg_list = &to, .num_sge = 1 }, *bad_recv;
	struct ibv_wc wc;
	void *cq_context;

	CHECK_OK(VERB(ibv_query_gid)(context, 1, 0, &path.grh.dgid));
	send.wr.ud.ah = MUST(VERB(ibv_create_ah)(pd, &path));
	send.wr.ud.remote_qpn = qp->qp_num;
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	CHECK_OK(ibv_post_recv(qp, &recv, &bad_recv));
	CHECK_OK(ibv_post_send(qp, &send, &bad_send));
	CHECK_OK(VERB(ibv_get_cq_event)(channel, &woken, &cq_context));
	CHECK(woken == cq);
	CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 1);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_OK(strcmp(data.received, data.sent));
}

/* Returns the context, if one was wanted. */
static struct ibv_context *load(bool sending)
{
	struct ibv_context *context = NULL;
	struct ibv_device **list;
	int count = 0;

	library = MUST(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL));
	list = VERB(ibv_get_device_list)(&count);
	printf("%d devices\n", count);
	if (sending) {
		CHECK_GE(count, 1);
		send_to_self(context = MUST(VERB(ibv_open_device)(list[0])));
	}
	return context;
}

/* The preload's hooks, the fork handlers and the device's thread all lead into the provider. */
static void unload(void)
{
	pid_t child;
	int status;

	CHECK_OK(dlclose(library));
	CHECK_EQ(write(-1, "", 1), -1);
	CHECK_OK(madvise(NULL, 0, MADV_NORMAL));
	child = fork();
	if (!child)
		_exit(0);
	CHECK(waitpid(child, &status, 0) == child && !status);
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	CHECK(!dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD));
	if (strcmp(argv[1], "reload")) {
		load(!strcmp(argv[1], "send"));
		return 0;
	}
	for (int left_open = 0; left_open < 2; left_open++) {
		struct ibv_context *context = load(true);

		if (!left_open)
			CHECK_OK(VERB(ibv_close_device)(context));
		unload();
	}
	load(true);
	return 0;
}
