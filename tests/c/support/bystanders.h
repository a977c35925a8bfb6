/* Threads that would notice a pause or a swap. Each fails the case if it does. */
#ifndef SUPPORT_BYSTANDERS_H
#define SUPPORT_BYSTANDERS_H

#include <pthread.h>
#include <stdatomic.h>

#include "pages.h"

#define WRITTEN_SIZE (64 * KIB)

/* How often the writers have checked and rewritten their memory. */
extern atomic_ulong writer_sweeps;

pthread_t start_thread(void *(*run)(void *), void *argument);

/* Returns WRITTEN_SIZE bytes that two threads keep writing, one itself and one through the kernel. */
uint8_t *start_writers(void);

/* Threads that sleep in one system call each. SIGSTOP would end some with EINTR, if `all`. */
void start_sleepers(bool all);

#endif
