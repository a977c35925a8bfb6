/* What a process uses, for tests that look for leaks. */
#ifndef SUPPORT_USAGE_H
#define SUPPORT_USAGE_H

#include <stdbool.h>
#include <sys/types.h>

struct usage {
	long descriptors, threads, mappings, resident_kib;
};

struct usage usage_of(pid_t pid);

/* The process uses no more than it did, or soon will not. */
void check_flat(pid_t pid, struct usage before);

/* A number from /proc/PID/status. `name` ends with its colon. */
long status_field(pid_t pid, const char *name);

/* Also true of a thread that has ended. */
bool is_asleep(pid_t thread);

pid_t service_pid(void);

#endif
