/* Reads what a process uses from /proc. */
#include <dirent.h>

#include "usage.h"
#include "wait.h"

static long count_entries(const char *path)
{
	DIR *dir = MUST(opendir(path));
	long count = 0;

	for (struct dirent *entry; (entry = readdir(dir));)
		count += entry->d_name[0] != '.';
	closedir(dir);
	return count;
}

static long count_lines(const char *path)
{
	FILE *file = MUST(fopen(path, "r"));
	long count = 0;

	for (int c; (c = getc(file)) != EOF;)
		count += c == '\n';
	fclose(file);
	return count;
}

long status_field(pid_t pid, const char *name)
{
	char text[256];
	FILE *file;

	snprintf(text, sizeof(text), "/proc/%d/status", pid);
	file = MUST(fopen(text, "r"));
	do
		MUST(fgets(text, sizeof(text), file));
	while (strncmp(text, name, strlen(name)));
	fclose(file);
	return atol(text + strlen(name));
}

bool is_asleep(pid_t thread)
{
	char path[32], state;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/stat", thread);
	file = fopen(path, "r");
	if (!file)
		return true;
	if (fscanf(file, "%*d (%*[^)]) %c", &state) != 1)
		state = 'S';
	fclose(file);
	return state == 'S';
}

pid_t service_pid(void)
{
	char path[4096];
	FILE *file;
	pid_t pid;

	snprintf(path, sizeof(path), "%s/lock", MUST(getenv("SOFTHCA_DIR")));
	file = MUST(fopen(path, "r"));
	CHECK_EQ(fscanf(file, "%d", &pid), 1);
	fclose(file);
	return pid;
}

struct usage usage_of(pid_t pid)
{
	char fds[64], maps[64];

	snprintf(fds, sizeof(fds), "/proc/%d/fd", pid);
	snprintf(maps, sizeof(maps), "/proc/%d/maps", pid);
	return (struct usage){ count_entries(fds), status_field(pid, "Threads:"), count_lines(maps),
			       status_field(pid, "VmRSS:") };
}

/* The allocator may keep a few more mappings and pages. */
void check_flat(pid_t pid, struct usage before)
{
	WAIT_UNTIL(usage_of(pid).descriptors <= before.descriptors);
	WAIT_UNTIL(usage_of(pid).threads <= before.threads);
	CHECK_LE(usage_of(pid).mappings, before.mappings + 8);
	CHECK_LE(usage_of(pid).resident_kib, before.resident_kib + 1024);
}
