/* sysfs agrees with the verbs, has the kernel's formats and errors, and follows the port. */
#include <fcntl.h>
#include <stdarg.h>

#include "support/remote.h"

#define DEVICE "/sys/class/infiniband/softhca0/"
#define IN_PORT DEVICE "ports/1/"

static const char *text_of(int fd)
{
	static char text[128];
	ssize_t length = pread(fd, text, sizeof(text), 0);

	CHECK_GE(length, 1);
	CHECK_EQ(text[length - 1], '\n');
	text[length - 1] = 0;
	return text;
}

static const char *attribute(const char *path)
{
	int fd = (note("%s", path), open(path, O_RDONLY));
	const char *text = text_of(fd);

	CHECK_OK(close(fd));
	return text;
}

static uint64_t number(const char *path)
{
	return strtoull(attribute(path), NULL, 0);
}

__attribute__((format(printf, 2, 3))) static void check(const char *path, const char *format, ...)
{
	char wanted[128];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(wanted, sizeof(wanted), format, arguments);
	va_end(arguments);
	if (strcmp(attribute(path), wanted))
		FAIL("it is \"%s\", wanted \"%s\"", attribute(path), wanted);
}

TEST(attributes_agree_with_the_verbs)
{
	struct ibv_context *context = open_device();
	struct ibv_device_attr device;
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_device(context, &device) || ibv_query_port(context, PORT, &port));
	check(DEVICE "fw_ver", "%s", device.fw_ver);
	check(DEVICE "device/vendor", "0x%04x", device.vendor_id & 0xffff);
	check(DEVICE "device/device", "0x%04x", device.vendor_part_id);
	check(IN_PORT "state", "%d: ACTIVE", port.state);
	check(IN_PORT "phys_state", "%d: LinkUp", port.phys_state);
	check(IN_PORT "lid", "0x%x", port.lid);
	check(IN_PORT "sm_lid", "0x%x", port.sm_lid);
	check(IN_PORT "sm_sl", "%d", port.sm_sl);
	check(IN_PORT "lid_mask_count", "%d", port.lmc);
	check(IN_PORT "cap_mask", "0x%08x", port.port_cap_flags);
	/* These are the codes of four lanes and of EDR. */
	CHECK(port.active_width == 2 && port.active_speed == 32);
	check(IN_PORT "rate", "100 Gb/sec (4X EDR)");
}

TEST(an_empty_gid_is_zero_and_has_no_attributes)
{
	static const char *attributes[] = { IN_PORT "gid_attrs/types/63",
					    IN_PORT "gid_attrs/ndevs/63" };
	char byte;

	check(IN_PORT "gid_attrs/types/0", "RoCE v2");
	check(IN_PORT "gid_attrs/ndevs/0", "lo");
	check(IN_PORT "gids/63", "0000:0000:0000:0000:0000:0000:0000:0000");
	FOR_EACH(path, attributes)
		CHECK_REFUSED(read(open(*path, O_RDONLY), &byte, 1) >= 0, EINVAL);
	CHECK_REFUSED(open(IN_PORT "gids/64", O_RDONLY) >= 0, ENOENT);
}

TEST(the_state_follows_the_port_even_in_an_open_file)
{
	int state = open(IN_PORT "state", O_RDONLY);

	open_device();
	CHECK_OK(system("softhca port down"));
	CHECK(!strcmp(text_of(state), "1: DOWN"));
	check(IN_PORT "phys_state", "3: Disabled");
	CHECK_OK(system("softhca port up"));
	CHECK(!strcmp(text_of(state), "4: ACTIVE"));
	check(IN_PORT "counters/link_downed", "1");
}

/* Both ends are on one port, so it sends and receives each byte. */
TEST(counters_count_each_byte_once, each_mode)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UD };
	int received = open(IN_PORT "counters/port_rcv_data", O_RDONLY);
	uint64_t words = 0;

	FOR_EACH(type, types) {
		struct endpoint *ep = with_remote(OPTIONS(.type = *type));
		uint64_t packets = number(IN_PORT "counters/port_rcv_packets");

		post_recv(ep, 1, 0, KIB);
		REMOTE_SENDS(ep, 400, 0);
		EXPECT_SUCCESS(ep->recv_cq, 1);
		words += 400 / 4;
		if (*type == IBV_QPT_RC) {
			/* A WRITE and a READ. */
			CHECK_CARRIES_DATA(ep, ep->buffer.mr);
			words += 2 * ep->buffer.mr->length / 4;
		}
		WAIT_UNTIL(strtoull(text_of(received), NULL, 10) >= words);
		CHECK_GE(number(IN_PORT "counters/port_rcv_packets"), packets + 1);
		if (!number(IN_PORT "hw_counters/retransmits")) {
			CHECK_EQ(number(IN_PORT "counters/port_xmit_data"), words);
			CHECK_EQ(number(IN_PORT "counters/port_rcv_data"), words);
		}
	}
}

TEST(errors_are_counted)
{
	struct endpoint *ep = with_remote(OPTIONS(.type = IBV_QPT_UD));

	check(IN_PORT "hw_counters/qkey_violations", "0");
	REMOTE_DOES(ep, IBV_WR_SEND, .length = 8, .qkey = QKEY + 1);
	check(IN_PORT "hw_counters/qkey_violations", "1");
	check(IN_PORT "counters/port_xmit_discards", "1");
}

/* What `rdma` prints must have `wanted` in it. */
__attribute__((format(printf, 2, 3))) static void check_rdma(const char *words, const char *format, ...)
{
	char line[128], wanted[256], *output = NULL;
	size_t room = 0;
	va_list arguments;
	FILE *stream;

	va_start(arguments, format);
	vsnprintf(wanted, sizeof(wanted), format, arguments);
	va_end(arguments);
	snprintf(line, sizeof(line), "rdma %s", words);
	stream = MUST(popen(line, "r"));
	CHECK_GE(getdelim(&output, &room, 0, stream), 1);
	CHECK_OK(pclose(stream));
	if (!strstr(output, wanted))
		FAIL("%s printed \"%s\", wanted \"%s\"", line, output, wanted);
	free(output);
}

TEST(rdma_counts_and_lists_the_objects)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 1, .max_sge = 1 } };
	struct ibv_srq *srq = MUST(ibv_create_srq(ep->pd, &init));
	struct ibv_qp_init_attr unused;
	struct ibv_qp_attr attr;

	check_rdma("res", "softhca0: pd 2 cq 4 qp 2 cm_id 0 mr 2 ctx 2 srq 1");
	CHECK_OK(ibv_query_qp(ep->qp, &attr, IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &unused));
	check_rdma("res show qp",
		   "link softhca0/1 lqpn %u rqpn %u type RC state RTS rq-psn %u sq-psn %u pdn 1 pid %d comm sysfs",
		   ep->qp->qp_num, ep->remote.qpn, attr.rq_psn, attr.sq_psn, getpid());
	CHECK_OK(ibv_destroy_srq(srq) || ibv_destroy_qp(ep->qp));
	check_rdma("res", "pd 2 cq 4 qp 1 cm_id 0 mr 2 ctx 2 srq 0");
	peer_kill(ep->peer);
	check_rdma("res", "pd 1 cq 2 qp 0 cm_id 0 mr 1 ctx 1 srq 0");
}

/* More than a socket holds. */
TEST(rdma_lists_thousands_of_qps)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_qp_init_attr init = { .send_cq = ep->send_cq, .recv_cq = ep->recv_cq,
					 .qp_type = IBV_QPT_UD, .cap = { 1, 1, 1, 1 } };

	for (int i = 0; i < 4000; i++)
		MUST(ibv_create_qp(ep->pd, &init));
	check_rdma("res show qp | grep -c 'type UD'", "4000\n");
}
