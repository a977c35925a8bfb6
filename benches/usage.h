/* What a process holds. */
#ifndef USAGE_H
#define USAGE_H

#include <sys/types.h>

/*
 * Bytes of resident data and page tables. A shared page is divided among the processes that map
 * it, so that their figures add up.
 */
long memory_of(pid_t pid);

long descriptors_of(pid_t pid);

/* The service of the fabric that this program runs in. */
pid_t service_pid(void);

#endif
