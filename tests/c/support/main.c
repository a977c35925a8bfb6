/* Runs the case named on the command line. A program with its own main() does not link this. */
#include <sys/wait.h>

#include "test.h"

static struct test_case *cases;

void register_case(struct test_case *test)
{
	test->next = cases;
	cases = test;
}

static void __attribute__((noreturn)) run(const struct test_case *test)
{
	test->run();
	peers_finish();
	exit(0);
}

static void run_in_child(const struct test_case *test)
{
	pid_t child = fork_bound();
	int status;

	if (!child)
		run(test);
	CHECK_EQ(waitpid(child, &status, 0), child);
	if (WIFSIGNALED(status))
		FAIL("%s", strsignal(WTERMSIG(status)));
	if (WEXITSTATUS(status))
		exit(WEXITSTATUS(status));
}

int main(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "--list")) {
		for (const struct test_case *test = cases; test; test = test->next)
			puts(test->name);
		return 0;
	}
	for (const struct test_case *test = cases; test && argc == 2; test = test->next) {
		if (strcmp(argv[1], test->name))
			continue;
		if (test->each_api) {
			run_in_child(test);
			extended_api = true;
		}
		run(test);
	}
	fprintf(stderr, "usage: %s CASE | --list\n", argv[0]);
	return 2;
}
