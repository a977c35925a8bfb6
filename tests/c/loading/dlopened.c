/*
 * Loads libibverbs as NCCL does, with dlopen and RTLD_LOCAL, which hides it and the provider from
 * the preload. With "count" it prints the number of devices; with "send" it also uses the first.
 * With "reload" it does that several times, and unloads libibverbs in between.
 */
#include <sys/mman.h>
#include <sys/wait.h>

#include "by_handle.h"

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
