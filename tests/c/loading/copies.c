/*
 * copies WHEN [local|global LIBRARY]...: uses the device through several copies of libibverbs.
 * Each is loaded just before its use ("in-turn"), all before any use ("up-front"), or each in a
 * thread of its own ("at-once").
 */
#include <infiniband/softhcadv.h>
#include <pthread.h>

#include "by_handle.h"

struct copy {
	const char *path;
	int scope;
	void *library;
	struct ibv_context *context;
	pthread_t thread;
};

/* Null unless the program is linked with -lsofthca. */
#pragma weak softhcadv_is_supported
#pragma weak softhcadv_create_cq_ex

static void load(struct copy *copy)
{
	if (!copy->library)
		copy->library = dlopen(copy->path, RTLD_NOW | copy->scope);
	if (!copy->library)
		fprintf(stderr, "%s\n", dlerror());
	library = MUST(copy->library);
}

/* An extended QP ends in private fields, whose place depends on the release. */
static void check_extended_qp(struct ibv_context *context)
{
	struct ibv_cq *cq = MUST(VERB(ibv_create_cq)(context, 2, NULL, NULL, 0));
	struct ibv_qp_init_attr_ex init = {
		.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = MUST(VERB(ibv_alloc_pd)(context)), .send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	struct ibv_qp *qp = MUST(verbs_get_ctx(context)->create_qp_ex(context, &init));

	CHECK(VERB(ibv_qp_to_qp_ex)(qp));
	CHECK(!VERB(ibv_qp_to_qp_ex)(create_qp(init.pd, cq)));
}

static void check_direct_verbs(struct ibv_context *context)
{
	struct ibv_cq_init_attr_ex init = { .cqe = 1 };
	struct ibv_cq_ex *cq = MUST(softhcadv_create_cq_ex(context, &init, NULL));

	CHECK(softhcadv_is_supported(context->device));
	CHECK_OK(VERB(ibv_destroy_cq)(ibv_cq_ex_to_cq(cq)));
}

static void use(struct copy *copy)
{
	struct ibv_device **list;
	int count = 0;

	load(copy);
	list = VERB(ibv_get_device_list)(&count);
	CHECK_EQ(count, 1);
	if (!copy->context)
		copy->context = MUST(VERB(ibv_open_device)(list[0]));
	VERB(ibv_free_device_list)(list);
	send_to_self(copy->context);
	check_extended_qp(copy->context);
	if (softhcadv_is_supported) {
		check_direct_verbs(copy->context);
		puts("the direct verbs work");
	}
}

static void *use_in_thread(void *copy)
{
	use(copy);
	return NULL;
}

int main(int argc, char **argv)
{
	int count = argc / 2 - 1;
	struct copy *copies = MUST(calloc(count, sizeof(*copies)));

	for (int i = 0; i < count; i++) {
		copies[i].scope = strcmp(argv[2 * i + 2], "global") ? RTLD_LOCAL : RTLD_GLOBAL;
		copies[i].path = argv[2 * i + 3];
		if (!strcmp(argv[1], "up-front"))
			load(&copies[i]);
	}
	if (!strcmp(argv[1], "at-once")) {
		for (int i = 0; i < count; i++)
			CHECK_OK(pthread_create(&copies[i].thread, NULL, use_in_thread, &copies[i]));
		for (int i = 0; i < count; i++)
			CHECK_OK(pthread_join(copies[i].thread, NULL));
	}
	for (int i = 0; i < count; i++)
		use(&copies[i]);
	/* Again, now that all have come, and while those before it leave. */
	for (int i = 0; i < count; i++) {
		use(&copies[i]);
		CHECK_OK(VERB(ibv_close_device)(copies[i].context));
	}
	return 0;
}
