/* Assertions. One that fails says where and why on stderr, and ends the process. */
#ifndef SUPPORT_CHECK_H
#define SUPPORT_CHECK_H

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

/* Points `item` at each element of an array in turn. */
#define FOR_EACH(item, array) \
	for (typeof(&(array)[0]) item = (array); item < (array) + ARRAY_SIZE(array); item++)

#define STRINGIFY_(x) #x
#define STRINGIFY(x) STRINGIFY_(x)
#define HERE __FILE__ ":" STRINGIFY(__LINE__)

/*
 * Makes the helpers use ibv_create_qp_ex with the ibv_wr_* builders and ibv_create_cq_ex with
 * ibv_start_poll, in place of ibv_post_send and ibv_poll_cq.
 */
extern bool extended_api;

void fail_at(const char *where, const char *format, ...)
	__attribute__((noreturn, format(printf, 2, 3)));

/* Names the step of a loop. The latest note is shown if a check fails. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Ends a case that cannot run on this machine. Call it before peer_fork(). */
void skip(const char *reason) __attribute__((noreturn));

/* Whether the device can hold a program's threads still, as it must to adopt pages under them. */
#ifdef __x86_64__
#define CAN_PAUSE true
#else
#define CAN_PAUSE false
#endif
#define NEED_PAUSES() (CAN_PAUSE ? (void)0 : skip("threads can be paused only on x86-64"))

#define FAIL(...) fail_at(HERE, __VA_ARGS__)

#define CHECK(condition)                                                    \
	do {                                                                \
		if (!(condition))                                           \
			FAIL("%s is false (errno %d)", #condition, errno);  \
	} while (0)

#define CHECK_OP(left, op, right)                                                            \
	do {                                                                                 \
		long long left_ = (long long)(left), right_ = (long long)(right);            \
		if (!(left_ op right_))                                                      \
			FAIL("%s is %lld (%#llx), wanted %s %s (%lld)", #left, left_, left_, \
			     #op, #right, right_);                                           \
	} while (0)

#define CHECK_EQ(left, right) CHECK_OP(left, ==, right)
#define CHECK_NE(left, right) CHECK_OP(left, !=, right)
#define CHECK_LE(left, right) CHECK_OP(left, <=, right)
#define CHECK_GE(left, right) CHECK_OP(left, >=, right)

/* For calls that return 0 on success. */
#define CHECK_OK(call) CHECK_OP(call, ==, 0)

/* For constructors: gives the pointer, which must not be NULL. */
#define MUST(call)                                                      \
	({                                                              \
		__auto_type made_ = (call);                             \
		if (!made_)                                             \
			FAIL("%s failed: %s", #call, strerror(errno));  \
		made_;                                                  \
	})

/* For constructors that must return NULL and set errno. */
#define CHECK_REFUSED(call, error)                                                      \
	do {                                                                            \
		errno = 0;                                                              \
		if (call)                                                               \
			FAIL("%s succeeded, wanted %s", #call, #error);                 \
		if (errno != (error))                                                   \
			FAIL("%s gave \"%s\", wanted %s", #call, strerror(errno), #error); \
	} while (0)

#endif
