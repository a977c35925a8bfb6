/*
 * The libibverbs of rdma-core RELEASE, with the private ABI number ABI. It loads drivers as the
 * real one does, and counts a device for each that registers.
 */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define PASTE(left, right) left##right
#define REGISTER_DRIVER(abi) PASTE(verbs_register_driver_, abi)

#define QP_EX_SIZE 344

#define NEVER_CALLED(name) void name(void) { abort(); }

NEVER_CALLED(_verbs_init_and_alloc_context)
NEVER_CALLED(verbs_uninit_context)
NEVER_CALLED(verbs_set_ops)
NEVER_CALLED(verbs_init_cq)
#if RELEASE >= 36
NEVER_CALLED(ibv_query_qp_data_in_order)
#endif

/* The provider asks this where the private word after an ibv_qp_ex is. Here it has 20 builders. */
void *ibv_qp_to_qp_ex(unsigned int *qp)
{
	return qp[QP_EX_SIZE / sizeof(*qp)] ? qp : NULL;
}

static int drivers;

void REGISTER_DRIVER(ABI)(const void *ops)
{
	drivers++;
}

void *ibv_get_device_list(int *count)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s-rdmav%d.so", getenv("RDMAV_DRIVERS"), ABI);
	if (!dlopen(path, RTLD_NOW))
		fprintf(stderr, "mock: %s\n", dlerror());
	*count = drivers;
	return NULL;
}
