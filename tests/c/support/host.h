/* The host that a case runs on: its network settings, and the device's counters. */
#ifndef SUPPORT_HOST_H
#define SUPPORT_HOST_H

#include "wait.h"

/* Has the harness run a line of shell as this host's administrator. Only under run_apart(). */
void administer(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Whether `softhca run` has set one of its variables, such as SOFTHCA_WIRE. */
bool is_set(const char *variable);

/* A value from `softhca status`, for the device that the environment names. */
uint64_t counter(const char *name);

#endif
