/*
 * The one header that a test program includes. A program is a set of cases, and runs the one
 * named by its argument:
 *
 *	TEST_EACH_API(write_arrives)
 *	{
 *		struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UC));
 *
 *		if (ep->initiator) ... else ...
 *	}
 *
 * Each case becomes the tests cases::FILE::CASE::MODE. Its modes follow its name, on the same line,
 * or else are those of its file, or else `once`:
 *
 *	MODES(each_mode);
 *	TEST(stopped_target, mapped, copied)
 *
 * A mode is a function of tests/suite/modes.rs. `each_mode` stands for mapped, copied, packets and
 * udp, and `each_efa_mode` for the same with --efa. A case that is marked `elsewhere` is run by a
 * Rust test, which judges more than its status.
 */
#ifndef SUPPORT_TEST_H
#define SUPPORT_TEST_H

#include "buffer.h"
#include "check.h"
#include "endpoint.h"
#include "peer.h"
#include "post.h"
#include "wait.h"

struct test_case {
	const char *name;
	void (*run)(void);
	bool each_api;
	struct test_case *next;
};

void register_case(struct test_case *test);

#define DEFINE_CASE(name, each_api)                                              \
	static void case_##name(void);                                           \
	__attribute__((constructor)) static void register_##name(void)           \
	{                                                                        \
		static struct test_case test = { #name, case_##name, each_api }; \
		register_case(&test);                                            \
	}                                                                        \
	static void case_##name(void)

/* tests/cases/build.rs reads the modes. */
#define MODES(...) _Static_assert(true, "")

#define TEST(name, ...) DEFINE_CASE(name, false)

/* Runs twice, in fresh processes: with extended_api clear, then set. */
#define TEST_EACH_API(name, ...) DEFINE_CASE(name, true)

#endif
