/* Reads from /proc what a process holds. */
#include <dirent.h>
#include <err.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "usage.h"

/* The number on the first line of the file that fits `format`. */
static long number_in(const char *path, const char *format)
{
	FILE *file = fopen(path, "r");
	char line[256];
	long number;

	if (!file)
		err(1, "%s", path);
	do {
		if (!fgets(line, sizeof(line), file))
			errx(1, "nothing in %s fits \"%s\"", path, format);
	} while (sscanf(line, format, &number) != 1);
	fclose(file);
	return number;
}

long memory_of(pid_t pid)
{
	char pages[64], status[64];

	snprintf(pages, sizeof(pages), "/proc/%d/smaps_rollup", pid);
	snprintf(status, sizeof(status), "/proc/%d/status", pid);
	return 1024 * (number_in(pages, "Pss_Anon: %ld") + number_in(pages, "Pss_Shmem: %ld") +
		       number_in(status, "VmPTE: %ld"));
}

long descriptors_of(pid_t pid)
{
	char path[64];
	long count = 0;
	DIR *folder;

	snprintf(path, sizeof(path), "/proc/%d/fd", pid);
	folder = opendir(path);
	if (!folder)
		err(1, "%s", path);
	for (struct dirent *entry; (entry = readdir(folder));)
		count += entry->d_name[0] != '.';
	closedir(folder);
	return count;
}

pid_t service_pid(void)
{
	const char *fabric = getenv("SOFTHCA_DIR");
	char lock[PATH_MAX];

	if (!fabric)
		errx(1, "start this program with `softhca run --`");
	snprintf(lock, sizeof(lock), "%s/lock", fabric);
	return number_in(lock, "%ld");
}
