/* Polls CQs through either API, and reads event descriptors. */
#include <inttypes.h>
#include <poll.h>
#include <time.h>

#include "host.h"
#include "wait.h"

#define NS_PER_MS UINT64_C(1000000)

/* Spinning for longer would starve the peer on a busy machine. */
#define SPIN_NS 50000

uint8_t short_timeout(void)
{
	return getenv("SOFTHCA_TEST_SLOW") ? 18 : 14;
}

uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 * NS_PER_MS + now.tv_nsec;
}

void sleep_ms(unsigned int ms)
{
	struct timespec left = { ms / 1000, ms % 1000 * NS_PER_MS };

	CHECK_OK(TEMP_FAILURE_RETRY(nanosleep(&left, &left)));
}

void keep_waiting(const char *where, const char *what, uint64_t start)
{
	uint64_t waited = now_ns() - start;

	if (waited > DEADLINE_MS * NS_PER_MS)
		fail_at(where, "timed out waiting for %s", what);
	if (waited > SPIN_NS)
		usleep(50);
}

static struct ibv_wc read_current(struct ibv_cq_ex *cq)
{
	struct ibv_wc wc = {
		.wr_id = cq->wr_id,
		.status = cq->status,
		.vendor_err = ibv_wc_read_vendor_err(cq),
		.qp_num = ibv_wc_read_qp_num(cq),
	};

	if (wc.status != IBV_WC_SUCCESS)
		return wc;
	wc.opcode = ibv_wc_read_opcode(cq);
	wc.byte_len = ibv_wc_read_byte_len(cq);
	wc.wc_flags = ibv_wc_read_wc_flags(cq);
	wc.src_qp = ibv_wc_read_src_qp(cq);
	wc.slid = ibv_wc_read_slid(cq);
	wc.sl = ibv_wc_read_sl(cq);
	wc.dlid_path_bits = ibv_wc_read_dlid_path_bits(cq);
	if (wc.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV))
		wc.imm_data = ibv_wc_read_imm_data(cq);
	return wc;
}

bool poll_wc(struct ibv_cq *cq, struct ibv_wc *wc)
{
	struct ibv_cq_ex *cq_ex = (struct ibv_cq_ex *)cq;
	int result;

	if (!extended_api) {
		result = ibv_poll_cq(cq, 1, wc);
		CHECK_GE(result, 0);
		return result;
	}
	result = ibv_start_poll(cq_ex, &(struct ibv_poll_cq_attr){});
	if (result == ENOENT)
		return false;
	CHECK_OK(result);
	*wc = read_current(cq_ex);
	ibv_end_poll(cq_ex);
	return true;
}

struct ibv_wc wait_wc(const char *where, struct ibv_cq *cq)
{
	struct ibv_wc wc;

	for (uint64_t start = now_ns(); !poll_wc(cq, &wc);)
		keep_waiting(where, "a completion", start);
	return wc;
}

struct ibv_wc expect_wc(const char *where, struct ibv_cq *cq, uint64_t wr_id,
			enum ibv_wc_status status)
{
	struct ibv_wc wc = wait_wc(where, cq);

	if (wc.wr_id != wr_id || wc.status != status)
		fail_at(where, "request %" PRIu64 " gave \"%s\", wanted \"%s\" for %" PRIu64,
			wc.wr_id, ibv_wc_status_str(wc.status), ibv_wc_status_str(status), wr_id);
	return wc;
}

void expect_no_wc(const char *where, struct ibv_cq *cq)
{
	struct ibv_wc wc;

	for (int ms = 0; ms < QUIET_MS; ms++) {
		sleep_ms(1);
		if (poll_wc(cq, &wc))
			fail_at(where, "request %" PRIu64 " gave \"%s\", wanted no completion",
				wc.wr_id, ibv_wc_status_str(wc.status));
	}
}

bool is_readable(int fd, int timeout_ms)
{
	struct pollfd watched = { .fd = fd, .events = POLLIN };

	return TEMP_FAILURE_RETRY(poll(&watched, 1, timeout_ms)) == 1;
}

void expect_unreadable(const char *where, int fd, const char *what)
{
	if (is_readable(fd, QUIET_MS))
		fail_at(where, "%s came, wanted none", what);
}

void expect_cq_event(const char *where, struct ibv_cq *cq)
{
	struct ibv_cq *signaled;
	void *cq_context;

	if (!is_readable(cq->channel->fd, DEADLINE_MS))
		fail_at(where, "timed out waiting for a CQ event");
	CHECK_OK(ibv_get_cq_event(cq->channel, &signaled, &cq_context));
	if (signaled != cq || cq_context != cq->cq_context)
		fail_at(where, "the event is for another CQ");
	ibv_ack_cq_events(cq, 1);
}

struct ibv_async_event expect_async_event(const char *where, struct ibv_context *context,
					  enum ibv_event_type type)
{
	struct ibv_async_event event;

	if (!is_readable(context->async_fd, DEADLINE_MS))
		fail_at(where, "timed out waiting for the event \"%s\"", ibv_event_type_str(type));
	CHECK_OK(ibv_get_async_event(context, &event));
	/* A late packet of the last connection raises this if it finds the QP in RTR. */
	if (event.event_type == IBV_EVENT_COMM_EST && type != IBV_EVENT_COMM_EST &&
	    is_set("SOFTHCA_WIRE")) {
		ibv_ack_async_event(&event);
		return expect_async_event(where, context, type);
	}
	if (event.event_type != type)
		fail_at(where, "got the event \"%s\", wanted \"%s\"",
			ibv_event_type_str(event.event_type), ibv_event_type_str(type));
	ibv_ack_async_event(&event);
	return event;
}
