/* A daemon that starts as root, and becomes another user before it touches the device. */
#include <grp.h>
#include <rdma/rdma_cma.h>

#include "support/remote.h"

MODES(as_root);

#define DAEMON 65533

static void use_the_device(struct peer *root)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	remote_connect(ep, root);
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
	CHECK_OK(access("/sys/class/infiniband/softhca0/ports/1/state", R_OK));
	CHECK(!strncmp(MUST(realpath(ep->context->device->ibdev_path, NULL)), "/sys/devices/", 13));
	MUST(rdma_create_event_channel());
}

TEST(setuid_then_talk_to_root)
{
	struct peer *root = remote_spawn(OPTIONS());

	CHECK_OK(setgroups(0, NULL) || setgid(DAEMON) || setuid(DAEMON));
	use_the_device(root);
}

/* libibverbs then ignores its variables. */
TEST(seteuid_then_talk_to_root)
{
	struct peer *root = remote_spawn(OPTIONS());

	CHECK_OK(seteuid(DAEMON));
	use_the_device(root);
}

TEST(the_privileged_ports_are_given_up_too)
{
	struct sockaddr_in address = { AF_INET, htons(1023) };
	struct rdma_cm_id *id;

	CHECK_OK(setreuid(DAEMON, DAEMON));
	CHECK_OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	CHECK_REFUSED(!rdma_bind_addr(id, (struct sockaddr *)&address), EACCES);
}
