/*
 * Members with one SRD or RU QP each exchange checked traffic, while they are killed and stopped at
 * random moments. The first two are never killed, and must end with all of their receives.
 */
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "station.h"
#include "support/rounds.h"

#define MEMBERS 4
#define BYSTANDERS 2
#define RECEIVES 32
#define SLOT (16 * KIB)
/* A member's buffer: what it sends and lets others read, then a slot for each peer's READ. */
#define FETCHED(peer) ((1 + (peer)) * SLOT)
#define RECEIVE(id) FETCHED(MEMBERS + (id))

enum phase { EXCHANGE, REST, COUNT_RECEIVES };

static struct {
	_Atomic enum phase phase;
	struct member {
		/* Its contact is valid while `published` equals `generation`. */
		_Atomic uint32_t generation, published, doomed, rests;
		struct contact contact;
		_Atomic uint64_t progress[MEMBERS];
	} members[MEMBERS];
} *board;

static pid_t pids[MEMBERS];

struct link {
	struct contact to;
	uint32_t generation, next, last_heard;
	bool is_busy;
};

static size_t length_of(uint32_t token)
{
	return 1 + token * 2654435761u % (on_efa() ? EFA_MAX_SEND : SLOT);
}

static void post_next(struct station *st, int self, int peer, struct link *link)
{
	struct member *member = &board->members[peer];
	uint32_t generation = member->published;
	struct ibv_qp_ex *qp;

	if (generation != link->generation) {
		struct contact contact = member->contact;

		if (generation != member->generation)
			return;
		if (link->to.ah)
			CHECK_OK(ibv_destroy_ah(link->to.ah));
		link->to = reach(st, contact);
		link->generation = generation;
	}
	if (!generation || member->doomed >= generation)
		return;
	link->is_busy = true;
	qp = begin(st, peer);
	if (++link->next % 2) {
		memset(st->buffer.data + FETCHED(peer), BLANK, SLOT);
		ibv_wr_rdma_read(qp, link->to.rkey, link->to.addr);
	} else {
		ibv_wr_send_imm(qp, self << 30 | board->members[self].generation % 1024 << 20 |
					    link->next % (1 << 20));
	}
	ibv_wr_set_sge(qp, st->buffer.mr->lkey,
		       (uintptr_t)st->buffer.data + (link->next % 2 ? FETCHED(peer) : 0),
		       length_of(link->next % (1 << 20)));
	set_peer(qp, &link->to);
	CHECK_OK(ibv_wr_complete(qp));
}

static void finish_request(struct station *st, int self, struct link *link, const struct ibv_wc *wc)
{
	link->is_busy = false;
	/* A stopped peer posts no receives, and one that has just started has no handle for us. */
	if (wc->status == IBV_WC_RNR_RETRY_EXC_ERR || wc->status == IBV_WC_REM_OP_ERR ||
	    board->members[wc->wr_id].doomed >= link->generation)
		return;
	CHECK_EQ(wc->status, IBV_WC_SUCCESS);
	if (link->next % 2)
		CHECK_PATTERN(st->buffer.data + FETCHED(wc->wr_id), length_of(link->next % (1 << 20)), 1);
	board->members[self].progress[wc->wr_id]++;
}

static void check_message(struct station *st, struct link *links, const struct ibv_wc *wc)
{
	struct link *link = &links[wc->imm_data >> 30];
	uint32_t token = wc->imm_data % (1 << 20);

	CHECK_EQ(wc->status, IBV_WC_SUCCESS);
	CHECK_EQ(wc->byte_len, length_of(token));
	CHECK_PATTERN(st->buffer.data + RECEIVE(wc->wr_id), wc->byte_len, 1);
	CHECK_NE(wc->imm_data, link->last_heard);
	link->last_heard = wc->imm_data;
	memset(st->buffer.data + RECEIVE(wc->wr_id), BLANK, wc->byte_len);
	receive(st, wc->wr_id, RECEIVE(wc->wr_id), SLOT);
}

/* Fills every receive at once. One that a dead sender had taken comes back in time. */
static void count_receives(struct station *st, struct link *links)
{
	struct contact self = reach(st, contact_of(st));
	struct ibv_wc wc;

	while (poll_wc(st->recv_cq, &wc))
		check_message(st, links, &wc);
	for (int i = 0; i < RECEIVES; i++)
		WAIT_UNTIL((post_to(st, &self, IBV_WR_SEND, 0, 0, 1), !WAIT_WC(st->send_cq).status));
}

static void __attribute__((noreturn)) be_member(int self)
{
	struct station *st = station_open(PLAN(.size = RECEIVE(RECEIVES), .rnr_retry = 6));
	struct member *member = &board->members[self];
	struct link links[MEMBERS] = { 0 };
	struct ibv_wc wc;

	fill_pattern(st->buffer.data, SLOT, 1);
	for (int id = 0; id < RECEIVES; id++)
		receive(st, id, RECEIVE(id), SLOT);
	member->contact = contact_of(st);
	member->published = member->generation;
	while (board->phase != COUNT_RECEIVES) {
		bool rests = board->phase == REST;

		for (int peer = 0; peer < MEMBERS; peer++) {
			if (!links[peer].is_busy && board->phase == EXCHANGE)
				post_next(st, self, peer, &links[peer]);
			rests &= !links[peer].is_busy;
		}
		member->rests = rests;
		while (poll_wc(st->send_cq, &wc))
			finish_request(st, self, &links[wc.wr_id], &wc);
		while (poll_wc(st->recv_cq, &wc))
			check_message(st, links, &wc);
		usleep(random_below(100));
	}
	count_receives(st, links);
	exit(0);
}

static void start_member(int slot)
{
	board->members[slot].generation++;
	pids[slot] = fork_bound();
	if (!pids[slot])
		be_member(slot);
}

static void signal_member(int slot, int signal)
{
	int status;

	CHECK_OK(kill(pids[slot], signal));
	CHECK_EQ(waitpid(pids[slot], &status, WUNTRACED), pids[slot]);
	CHECK_EQ(WIFSTOPPED(status) ? WSTOPSIG(status) : WTERMSIG(status), signal);
}

static void wait_for_progress_everywhere(void)
{
	FOR_EACH(member, board->members) {
		FOR_EACH(progress, member->progress) {
			uint64_t before = *progress;

			WAIT_UNTIL(*progress > before + 1);
		}
	}
}

TEST(survivors_carry_on, each_mode, each_efa_mode)
{
	int status;

	CHECK_OK(setenv("SOFTHCA_LOG", "off", 1));
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(board != MAP_FAILED);
	for (int slot = 0; slot < MEMBERS; slot++)
		start_member(slot);
	for (long round = test_rounds(10); round; round--) {
		int victim = BYSTANDERS + random_below(MEMBERS - BYSTANDERS);
		int stopped = (victim + 1 + random_below(MEMBERS - 1)) % MEMBERS;

		wait_for_progress_everywhere();
		signal_member(stopped, SIGSTOP);
		usleep(random_below(3000));
		board->members[victim].doomed = board->members[victim].generation;
		signal_member(victim, SIGKILL);
		start_member(victim);
		usleep(random_below(3000));
		CHECK_OK(kill(pids[stopped], SIGCONT));
	}
	wait_for_progress_everywhere();
	board->phase = REST;
	FOR_EACH(member, board->members)
		WAIT_UNTIL(member->rests);
	board->phase = COUNT_RECEIVES;
	FOR_EACH(pid, pids)
		CHECK(waitpid(*pid, &status, 0) == *pid && !status);
}
