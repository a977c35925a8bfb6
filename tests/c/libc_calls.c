/* What the preload hooks works as it does without it. scripts/old-glibc runs these too. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#include "support/test.h"

#define IN_TREE "/sys/class/infiniband/softhca0"

/* As programs built against glibc 2.32 or older call them. */
#ifdef __x86_64__
#define STAT_VERSION 1
#else
#define STAT_VERSION 0
#endif

#define CALL(name, ...) ((int (*)())MUST(dlsym(RTLD_DEFAULT, name)))(__VA_ARGS__)

#define CHECK_FINDS(type, call)                             \
	do {                                                \
		found.st_mode = 0;                          \
		CHECK_OK(call);                             \
		CHECK_EQ(found.st_mode & S_IFMT, type);     \
	} while (0)

TEST(realpath_allocates)
{
	CHECK(!strcmp(MUST(realpath("/proc/.", NULL)), "/proc"));
	CHECK(strstr(MUST(realpath(IN_TREE, NULL)), "softhca0"));
}

TEST(both_generations_of_stat_work)
{
	int channel = open("/dev/infiniband/rdma_cm", O_RDWR);
	struct stat found;

	CHECK_FINDS(S_IFDIR, stat(IN_TREE, &found));
	CHECK_FINDS(S_IFDIR, fstatat(AT_FDCWD, IN_TREE, &found, 0));
	CHECK_FINDS(S_IFCHR, fstat(channel, &found));
	for (int large = 0; large < 2; large++) {
#define NAME(name) (large ? name "64" : name)
		CHECK_FINDS(S_IFDIR, CALL(NAME("stat"), IN_TREE, &found));
		CHECK_FINDS(S_IFDIR, CALL(NAME("__xstat"), STAT_VERSION, IN_TREE, &found));
		CHECK_FINDS(S_IFLNK, CALL(NAME("lstat"), "/proc/self", &found));
		CHECK_FINDS(S_IFLNK, CALL(NAME("__lxstat"), STAT_VERSION, "/proc/self", &found));
		CHECK_FINDS(S_IFCHR, CALL(NAME("fstat"), channel, &found));
		CHECK_FINDS(S_IFCHR, CALL(NAME("__fxstat"), STAT_VERSION, channel, &found));
		CHECK_FINDS(S_IFDIR, CALL(NAME("fstatat"), AT_FDCWD, IN_TREE, &found, 0));
		CHECK_FINDS(S_IFDIR,
			    CALL(NAME("__fxstatat"), STAT_VERSION, AT_FDCWD, IN_TREE, &found, 0));
	}
}
