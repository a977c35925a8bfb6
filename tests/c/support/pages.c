/* Reads /proc/self/maps and smaps. */
#include <dlfcn.h>
#include <glob.h>
#include <inttypes.h>
#include <pthread.h>
#include <sys/stat.h>

#include "pages.h"

uint8_t *map_pages(void *address, size_t size)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
	void *pages = mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0);

	CHECK(pages != MAP_FAILED);
	return pages;
}

uint8_t *map_pattern(size_t size, uint64_t seed)
{
	uint8_t *pages = map_pages(NULL, size);

	fill_pattern(pages, size, seed);
	return pages;
}

void protect_unseen(void *address, size_t size, int protection)
{
	static typeof(&mprotect) libcs;

	if (!libcs)
		libcs = MUST(dlsym(MUST(dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD)), "mprotect"));
	CHECK_OK(libcs(address, size, protection));
}

struct ibv_mr *register_memory(const struct endpoint *ep, void *address, size_t size)
{
	return MUST(ibv_reg_mr(ep->pd, address, size, ACCESS_ALL));
}

struct ibv_mr *adopt(const char *where, const struct endpoint *ep, void *address, size_t size)
{
	struct ibv_mr *mr = register_memory(ep, address, size);

	if (!count_adopted(address, size))
		fail_at(where, "the region was not adopted");
	return mr;
}

/* Whether the line opens a mapping that overlaps the range. */
static bool overlaps(const char *line, const void *address, size_t size)
{
	uintptr_t start, end;

	return sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &start, &end) == 2 &&
	       start < (uintptr_t)address + size && end > (uintptr_t)address;
}

static size_t count_matching(const void *address, size_t size, const char *mode, const char *name)
{
	FILE *maps = MUST(fopen("/proc/self/maps", "r"));
	size_t count = 0;
	char line[512];

	while (fgets(line, sizeof(line), maps))
		count += overlaps(line, address, size) && strstr(line, mode) && strstr(line, name);
	fclose(maps);
	return count;
}

size_t count_mappings(const void *address, size_t size)
{
	return count_matching(address, size, "", "");
}

size_t count_adopted(const void *address, size_t size)
{
	return count_matching(address, size, "-s ", "/memfd:softhca");
}

bool is_adopted(const void *address)
{
	return count_adopted(address, 1);
}

bool has_vm_flag(const void *address, const char *flag)
{
	FILE *smaps = MUST(fopen("/proc/self/smaps", "r"));
	bool found = false;
	char line[512];

	while (fgets(line, sizeof(line), smaps)) {
		found |= overlaps(line, address, 1);
		if (found && !strncmp(line, "VmFlags:", strlen("VmFlags:"))) {
			fclose(smaps);
			return strstr(line + strlen("VmFlags:"), flag);
		}
	}
	FAIL("%p is not mapped", address);
}

size_t resident_pages(void *address, size_t size)
{
	size_t pages = size / PAGE, count = 0;
	unsigned char *resident = MUST(malloc(pages));

	CHECK_OK(mincore(address, size, resident));
	for (size_t i = 0; i < pages; i++)
		count += resident[i] & 1;
	free(resident);
	return count;
}

long segment_bytes(void)
{
	char target[64];
	struct stat file;
	long bytes = 0;
	glob_t found;

	CHECK_OK(glob("/proc/self/fd/*", 0, NULL, &found));
	for (char **path = found.gl_pathv; *path; path++)
		if (readlink(*path, memset(target, 0, sizeof(target)), sizeof(target) - 1) > 0 &&
		    strstr(target, "memfd:softhca") && !stat(*path, &file))
			bytes += file.st_blocks * 512;
	globfree(&found);
	return bytes;
}

bool region_is(const struct ibv_mr *mr, const char *way)
{
	FILE *status = MUST(popen("softhca status", "re"));
	char line[300], key[20];
	bool found = false;

	snprintf(key, sizeof(key), "0x%08x", mr->rkey);
	while (fgets(line, sizeof(line), status))
		found |= strstr(line, key) && strstr(line, way);
	CHECK_OK(pclose(status));
	return found;
}

static void *idle(void *unused)
{
	for (;;)
		pause();
	return NULL;
}

void start_idle_thread(void)
{
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, idle, NULL));
}
