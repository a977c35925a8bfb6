/* seccomp filters, for every thread of the process. */
#ifndef SUPPORT_FILTER_H
#define SUPPORT_FILTER_H

#include <linux/seccomp.h>
#include <sys/syscall.h>

#include "check.h"

/* `action` is a SECCOMP_RET_ value. */
void filter_call(int number, uint32_t action);

#endif
