/* Every way that libc has of looking at /sys and /dev finds the device. */
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#include "support/filter.h"
#include "support/test.h"

#define CLASS "/sys/class/infiniband"
#define DEVICE CLASS "/softhca0"
#define ADDRESS "5348:00:00.0"
#define FUNCTION "/sys/devices/pci5348:00/" ADDRESS

#define CHECK_TEXT(found, wanted)                                             \
	do {                                                                  \
		const char *found_ = MUST(found);                             \
		if (strcmp(found_, wanted))                                   \
			FAIL("%s is %s, wanted %s", #found, found_, wanted); \
	} while (0)

static void check_is_node_type(int fd)
{
	char text[16] = "";

	CHECK_GE(read(fd, text, sizeof(text) - 1), 0);
	CHECK_TEXT(text + 0, "1: CA\n");
	CHECK_OK(close(fd));
}

TEST(any_spelling_from_any_folder)
{
	static const char *ways[][2] = {
		{ "/tmp", "//sys/./class//infiniband/softhca0/node_type" },
		{ "/", "sys/class/infiniband/softhca0/node_type" },
		{ "/sys/class", "infiniband/softhca0/node_type" },
		{ "/sys/class/net/lo", "../../../../class/infiniband/softhca0/node_type" },
		{ "/dev", "/sys/class/infiniband_verbs/uverbs0/device/infiniband/softhca0/node_type" },
		{ "/dev", "/sys/class/pci_bus/5348:00/../../" ADDRESS "/infiniband/softhca0/node_type" },
		{ "/sys/bus/pci/devices", ADDRESS "/infiniband/softhca0/node_type" },
		{ CLASS, "softhca0/node_type" },
		{ DEVICE "/ports/1", "../../node_type" },
		{ "/dev/infiniband", "../.." DEVICE "/node_type" },
	};
	int (*fortified)(int, const char *, int) = MUST(dlsym(RTLD_DEFAULT, "__openat_2"));

	FOR_EACH(way, ways) {
		int dir = open((*way)[0], O_RDONLY | O_DIRECTORY);

		note("%s from %s", (*way)[1], (*way)[0]);
		check_is_node_type(openat(dir, (*way)[1], O_RDONLY));
		check_is_node_type(fortified(dir, (*way)[1], O_RDONLY));
		CHECK_OK(chdir((*way)[0]));
		check_is_node_type(fileno(MUST(fopen((*way)[1], "r"))));
		CHECK_TEXT(realpath((*way)[1], NULL), FUNCTION "/infiniband/softhca0/node_type");
	}
}

TEST(going_up_leads_back_to_the_machine)
{
	char here[PATH_MAX];

	CHECK_OK(access(CLASS "/../net/lo", F_OK));
	CHECK_OK(chdir(DEVICE "/device"));
	CHECK_TEXT(getcwd(here, sizeof(here)), FUNCTION);
	CHECK_TEXT(canonicalize_file_name("."), FUNCTION);
	CHECK_OK(access("../../system/cpu", F_OK));
	CHECK_OK(chdir("../.."));
	CHECK_TEXT(get_current_dir_name(), "/sys/devices");
}

TEST(failures_are_the_kernels)
{
	char target[PATH_MAX];
	struct statvfs unused;
	struct stat found;

	CHECK_REFUSED(!access(CLASS "/softhca1", F_OK), ENOENT);
	CHECK_REFUSED(!access(DEVICE "/missing/../node_type", F_OK), ENOENT);
	CHECK_REFUSED(!access(DEVICE "/node_type/", F_OK), ENOTDIR);
	CHECK_REFUSED(realpath("/dev/infiniband/uverbs1", target), ENOENT);
	CHECK_REFUSED(readlink(CLASS, target, sizeof(target)) >= 0, EINVAL);
	CHECK_REFUSED(open(DEVICE "/ports/1/state", O_WRONLY) >= 0, EACCES);
	CHECK_REFUSED(fopen(DEVICE "/node_guid", "w"), EACCES);
	CHECK_OK(chdir(DEVICE));
	CHECK_REFUSED(open("fw_ver", O_WRONLY | O_TRUNC) >= 0, EACCES);
	CHECK_REFUSED(open("", O_RDONLY) >= 0, ENOENT);
	CHECK_OK(stat("fw_ver", &found));
	CHECK_EQ(found.st_mode, S_IFREG | 0444);
	CHECK_OK(statvfs(DEVICE, &unused));
	CHECK_GE(llistxattr(DEVICE, NULL, 0), 0);
}

static int count_in(DIR *stream, const char *name, int type)
{
	int count = 0;

	for (struct dirent *entry; (entry = readdir(stream));)
		count += !strcmp(entry->d_name, name) && entry->d_type == type;
	return count;
}

static int is_visible(const struct dirent *entry)
{
	return entry->d_name[0] != '.';
}

TEST(folders_list_our_entries_beside_the_machines)
{
	static const struct {
		const char *folder, *name;
		int type;
	} entries[] = {
		{ CLASS, "softhca0", DT_LNK },
		{ "/sys/class", "infiniband", DT_DIR },
		{ "/sys/class/", "net", DT_DIR },
		{ "/sys/devices", "pci5348:00", DT_DIR },
		{ "/sys/bus/pci/devices", ADDRESS, DT_LNK },
		{ "/dev", "infiniband", DT_DIR },
		{ "/dev", "null", DT_CHR },
		{ "/dev/infiniband", "uverbs0", DT_CHR },
		{ "/dev/infiniband", "rdma_cm", DT_CHR },
	};

	FOR_EACH(it, entries) {
		DIR *streams[] = { MUST(opendir(it->folder)),
				   MUST(fdopendir(open(it->folder, O_RDONLY))) };
		struct dirent **list;
		int count = scandir(it->folder, &list, is_visible, alphasort), found = 0;

		note("%s in %s", it->name, it->folder);
		FOR_EACH(stream, streams) {
			long start = telldir(*stream);

			CHECK_EQ(count_in(*stream, it->name, it->type), 1);
			seekdir(*stream, start);
			CHECK_EQ(count_in(*stream, it->name, it->type), 1);
			rewinddir(*stream);
			CHECK_EQ(count_in(*stream, it->name, it->type), 1);
			CHECK_OK(closedir(*stream));
		}
		CHECK_GE(count, 1);
		while (count--) {
			CHECK(is_visible(list[count]));
			CHECK(!count || strcoll(list[count - 1]->d_name, list[count]->d_name) < 0);
			found += !strcmp(list[count]->d_name, it->name);
			free(list[count]);
		}
		free(list);
		CHECK_EQ(found, 1);
	}
}

TEST(the_last_descriptor_still_lists_a_folder)
{
	static const char *folders[] = { "/dev", "/sys/class", DEVICE };
	int spare = dup(0);

	CHECK_OK(close(spare));
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ spare + 1, spare + 1 }));
	FOR_EACH(folder, folders) {
		DIR *stream = MUST(opendir(*folder));
		int count = 0;

		while (readdir(stream))
			count++;
		CHECK_GE(count, 5);
		CHECK_OK(closedir(stream));
	}
}

TEST(glob_gives_the_paths_that_were_asked_for)
{
	static const char *patterns[][2] = {
		{ CLASS "/*/ports/*/state", DEVICE "/ports/1/state" },
		{ "/sys/class/infini*d/softhca?", DEVICE },
		{ "/dev/infiniband/uverbs*", "/dev/infiniband/uverbs0" },
		{ "class/in*band/*", "class/infiniband/softhca0" },
	};
	glob_t found;

	CHECK_OK(chdir("/sys"));
	FOR_EACH(pattern, patterns) {
		note("%s", (*pattern)[0]);
		CHECK_OK(glob((*pattern)[0], 0, NULL, &found));
		CHECK_EQ(found.gl_pathc, 1);
		CHECK_TEXT(found.gl_pathv[0], (*pattern)[1]);
		CHECK(!(found.gl_flags & GLOB_ALTDIRFUNC));
		globfree(&found);
	}
}

#ifdef __x86_64__
__asm__(".symver old_glob, glob@GLIBC_2.2.5");
#else
__asm__(".symver old_glob, glob@GLIBC_2.17");
#endif
extern typeof(glob) old_glob;

/* As GNU make once did, it sets no gl_lstat. */
TEST(glob_serves_programs_built_for_its_first_version)
{
	glob_t found = { .gl_opendir = (void *)opendir, .gl_readdir = (void *)readdir,
			 .gl_closedir = (void *)closedir, .gl_stat = (void *)stat };

	CHECK_OK(old_glob(CLASS "/*/node_type", GLOB_ALTDIRFUNC, NULL, &found));
	CHECK_TEXT(found.gl_pathv[0], DEVICE "/node_type");
	CHECK(!found.gl_lstat);

	/* Only the second version finds a link that leads nowhere. */
	CHECK_OK(symlink("missing", "dangling"));
	CHECK_EQ(old_glob("dangling", 0, NULL, &found), GLOB_NOMATCH);
	CHECK_OK(glob("dangling", 0, NULL, &found));
	CHECK_OK(unlink("dangling"));
}

static int visits;

static int visit(const char *path, const struct stat *found, int kind, struct FTW *place)
{
	CHECK(!strncmp(path, DEVICE "/ports", strlen(DEVICE "/ports")));
	if (!strcmp(path + place->base, "rate")) {
		CHECK_TEXT(path, DEVICE "/ports/1/rate");
		CHECK_EQ(place->level, 2);
		visits++;
	}
	return 0;
}

static int visit_plainly(const char *path, const struct stat *found, int kind)
{
	visits += !strcmp(path, DEVICE "/ports/1/pkeys/0");
	return 0;
}

TEST(walks_reach_the_attributes)
{
	char *roots[] = { DEVICE "/ports", NULL };
	FTS *walk = MUST(fts_open(roots, FTS_PHYSICAL | FTS_NOCHDIR, NULL));

	for (FTSENT *entry; (entry = fts_read(walk));)
		visits += !strcmp(entry->fts_name, "rate") && !access(entry->fts_accpath, R_OK);
	CHECK_EQ(visits, 1);
	CHECK_OK(nftw(DEVICE "/ports/", visit, 4, FTW_PHYS));
	CHECK_EQ(visits, 2);
	CHECK_OK(ftw(DEVICE "/ports/1/pkeys", visit_plainly, 4));
	CHECK_EQ(visits, 3);
}

static void look_at_ordinary_paths(int signal)
{
	static const char *paths[] = { "/dev/null", "/etc/../etc/passwd", "/tmp/../softhca/counters",
				       "passwd", "../etc/passwd" };
	static struct stat found;

	FOR_EACH(path, paths) {
		int fd = open(*path, O_RDONLY);

		CHECK_EQ(fd >= 0, !strstr(*path, "softhca"));
		CHECK_EQ(fd >= 0, !stat(*path, &found));
		close(fd);
	}
}

TEST(ordinary_paths_cost_no_system_call)
{
	CHECK_OK(access(DEVICE, F_OK) || chdir("/etc"));
	/* The first relative path has the new working folder looked at. */
	look_at_ordinary_paths(0);
	filter_call(SYS_readlinkat, SECCOMP_RET_KILL_PROCESS);
	filter_call(SYS_getcwd, SECCOMP_RET_KILL_PROCESS);
	look_at_ordinary_paths(0);
}

static size_t stack_used_by(void (*handler)(int))
{
	static char stack[256 * KIB];
	struct sigaction action = { .sa_handler = handler, .sa_flags = SA_ONSTACK };
	size_t unused = 0;

	memset(stack, 1, sizeof(stack));
	CHECK_OK(sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) }, NULL));
	CHECK_OK(sigaction(SIGUSR1, &action, NULL) || chdir("/etc") || raise(SIGUSR1));
	while (stack[unused] == 1)
		unused++;
	return sizeof(stack) - unused;
}

static void do_nothing(int signal)
{
}

TEST(ordinary_paths_fit_a_signal_handlers_stack)
{
	/* The loader takes much, as it binds each function. */
	stack_used_by(look_at_ordinary_paths);
	CHECK_LE(stack_used_by(look_at_ordinary_paths) - stack_used_by(do_nothing), 3 * KIB);
}
