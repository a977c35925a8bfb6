/*
 * Kills and stops its own children at random moments, while they exchange checked traffic. The
 * first two members are never killed, and must end as they began.
 */
#include <signal.h>
#include <sys/wait.h>

#include "kill_storm_member.h"
#include "support/usage.h"

#define BYSTANDERS 2

static pid_t pids[MEMBERS];
static void *pool;

static void start_member(int slot)
{
	pids[slot] = fork_bound();
	if (!pids[slot])
		be_member(slot, pool);
}

static bool nobody_has_failed(void)
{
	int status;
	pid_t pid = waitpid(-1, &status, WNOHANG);

	if (pid)
		FAIL("process %d ended by itself, with status %#x", pid, status);
	return true;
}

static void signal_member(int slot, int signal)
{
	int status;

	CHECK_OK(kill(pids[slot], signal));
	CHECK_EQ(waitpid(pids[slot], &status, WUNTRACED), pids[slot]);
	CHECK_EQ(WIFSTOPPED(status) ? WSTOPSIG(status) : WTERMSIG(status), signal);
}

static void replace_member(int slot)
{
	board->members[slot].doomed = board->members[slot].generation;
	signal_member(slot, SIGKILL);
	board->members[slot].generation++;
	start_member(slot);
}

static void wait_for_progress_everywhere(void)
{
	uint64_t before[MEMBERS][MEMBERS];

	for (int from = 0; from < MEMBERS; from++)
		for (int to = 0; to < MEMBERS; to++)
			before[from][to] = board->members[from].to[to].progress;
	for (int from = 0; from < MEMBERS; from++) {
		for (int to = 0; to < MEMBERS; to++) {
			note("from member %d to %d", from, to);
			WAIT_UNTIL(nobody_has_failed() &&
				   board->members[from].to[to].progress > before[from][to] + 1);
		}
	}
}

/* Up to 30 ms, and often much less, so that some signals meet a process that is starting. */
static void pause_at_random(void)
{
	usleep(random_below(30000 >> random_below(4)));
}

/* Every round kills one member. Most also stop one, which may be the one that is then killed. */
static void play_round(void)
{
	int victim = BYSTANDERS + random_below(MEMBERS - BYSTANDERS);
	int stopped = random_below(MEMBERS + 2);

	pause_at_random();
	if (stopped < MEMBERS) {
		signal_member(stopped, SIGSTOP);
		pause_at_random();
	}
	replace_member(victim);
	if (stopped < MEMBERS && stopped != victim) {
		pause_at_random();
		CHECK_OK(kill(pids[stopped], SIGCONT));
	}
	if (nobody_has_failed() && random_below(2))
		wait_for_progress_everywhere();
}

static void finish_phase(enum phase phase)
{
	board->phase = phase;
	for (int slot = 0; slot < MEMBERS; slot++) {
		note("member %d in phase %d", slot, phase);
		WAIT_UNTIL(nobody_has_failed() && board->members[slot].phase_done == phase);
	}
}

/* How many processes' shared memory a process has mapped. */
static int segments_of(pid_t pid)
{
	char command[200];
	FILE *output;
	int count;

	snprintf(command, sizeof(command),
		 "awk '/memfd:softhca/ && !seen[$5]++ { n++ } END { print n + 0 }' /proc/%d/maps",
		 pid);
	output = MUST(popen(command, "re"));
	CHECK_EQ(fscanf(output, "%d", &count), 1);
	CHECK_OK(pclose(output));
	return count;
}

TEST(storm, elsewhere)
{
	int rounds = test_rounds(6), status;
	pid_t lasting[BYSTANDERS + 1];
	long descriptors[BYSTANDERS + 1];

	pool = map_pattern(POOL, 1);
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
		     -1, 0);
	CHECK(board != MAP_FAILED);
	FOR_EACH(member, board->members)
		member->generation = 1;
	for (int slot = 0; slot < MEMBERS; slot++)
		start_member(slot);
	wait_for_progress_everywhere();
	for (int i = 0; i <= BYSTANDERS; i++) {
		lasting[i] = i < BYSTANDERS ? pids[i] : service_pid();
		descriptors[i] = usage_of(lasting[i]).descriptors;
	}

	for (int round = 0; round < rounds; round++)
		play_round();

	wait_for_progress_everywhere();
	finish_phase(COUNT_RECEIVES);
	finish_phase(COUNT_MESSAGES);
	for (int i = 0; i <= BYSTANDERS; i++) {
		note("what lasting process %d holds", i);
		WAIT_UNTIL(usage_of(lasting[i]).descriptors <= descriptors[i]);
		WAIT_UNTIL(segments_of(lasting[i]) == MEMBERS);
	}
	board->phase = LEAVE;
	FOR_EACH(pid, pids) {
		CHECK_EQ(waitpid(*pid, &status, 0), *pid);
		CHECK_OK(status);
	}
}
