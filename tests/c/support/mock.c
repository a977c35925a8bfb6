/* The mock peer's socket, packets and ICRC. */
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <sys/socket.h>

#include "mock.h"

#define ROCE_PORT 4791
#define PSN_MASK 0xffffff
#define IP_HEADER_SIZE 20
#define UDP_HEADER_SIZE 8

/* The packets of a batch have the IPv4 IDs 0, 1, 2 and so on, which a socket does not see. */
#define MAX_BATCH 128

static int mock_socket = -1;
static bool is_xrc;
static struct sockaddr_in mock, device;

static struct sockaddr_in roce_address(const char *text)
{
	return (struct sockaddr_in){ AF_INET, htons(ROCE_PORT), { inet_addr(text) } };
}

void mock_bind(const char *address)
{
	/* This gives every packet the DF bit and an ID of 0. */
	int discover = IP_PMTUDISC_DO, room = 4 * KIB * KIB;

	close(mock_socket);
	mock = roce_address(address);
	mock_socket = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	CHECK_OK(setsockopt(mock_socket, IPPROTO_IP, IP_MTU_DISCOVER, &discover, sizeof(discover)));
	CHECK_OK(setsockopt(mock_socket, SOL_SOCKET, SO_RCVBUF, &room, sizeof(room)));
	CHECK_OK(bind(mock_socket, (struct sockaddr *)&mock, sizeof(mock)));
}

struct endpoint *connect_to_mock(const struct options *options, uint32_t psn)
{
	return face_mock(endpoint_open(options), psn);
}

void mock_start(void)
{
	device = roce_address(DEVICE_ADDRESS);
	mock_bind(MOCK_ADDRESS);
}

struct endpoint *face_mock(struct endpoint *ep, uint32_t psn)
{
	struct ibv_qp_attr attr;
	int mask;

	mock_start();
	ep->remote = (struct address){ .qpn = MOCK_QPN, .psn = psn & PSN_MASK };
	CHECK_EQ(inet_pton(AF_INET6, "::ffff:" MOCK_ADDRESS, &ep->remote.gid), 1);
	move_qp(ep, IBV_QPS_INIT);
	move_qp(ep, IBV_QPS_RTR);
	is_xrc = ep->qp->qp_type == IBV_QPT_XRC_RECV;
	if (is_xrc)
		return ep;
	mask = qp_attr_for(ep, IBV_QPS_RTS, &attr);
	attr.sq_psn = ep->remote.psn;
	CHECK_OK(ibv_modify_qp(ep->qp, &attr, mask));
	return ep;
}

void put_number(struct packet *packet, uint64_t value, size_t size)
{
	while (size--)
		packet->bytes[packet->size++] = value >> 8 * size;
}

void put_pattern(struct packet *packet, size_t size, uint64_t seed)
{
	CHECK_LE(packet->size + size + ICRC_SIZE, sizeof(packet->bytes));
	fill_pattern(packet->bytes + packet->size, size, seed);
	packet->size += size;
}

uint64_t get_number(const struct packet *packet, size_t offset, size_t size)
{
	uint64_t value = 0;

	CHECK_LE(offset + size, packet->size);
	while (size--)
		value = value << 8 | packet->bytes[offset++];
	return value;
}

struct packet *packet_to(const struct endpoint *ep, enum opcode opcode, uint32_t psn)
{
	static struct packet packet;

	packet.size = 0;
	put_number(&packet, opcode, 1);
	/* No pad bytes, and version 0. */
	put_number(&packet, 0, 1);
	put_number(&packet, 0xffff, 2);
	put_number(&packet, ep->qp->qp_num, 4);
	put_number(&packet, 1u << 31 | (psn & PSN_MASK), 4);
	return &packet;
}

struct packet *rdma(const struct endpoint *ep, enum opcode opcode, uint32_t psn,
		    size_t offset, uint32_t length, size_t payload)
{
	struct packet *packet = packet_to(ep, opcode, psn);

	put_number(packet, (uintptr_t)ep->buffer.data + offset, 8);
	put_number(packet, ep->buffer.mr->rkey, 4);
	put_number(packet, length, 4);
	put_pattern(packet, payload, 1);
	return packet;
}

struct packet *with_payload(const struct endpoint *ep, enum opcode opcode, uint32_t psn,
			    size_t payload)
{
	struct packet *packet = packet_to(ep, opcode, psn);

	put_pattern(packet, payload, 1);
	return packet;
}

/* The CRC of the packet under its IPv4 and UDP headers, with all ones where routers may write. */
static uint32_t icrc(const struct packet *packet, const struct sockaddr_in *from,
		     const struct sockaddr_in *to, uint16_t id)
{
	size_t udp_size = UDP_HEADER_SIZE + packet->size + ICRC_SIZE;
	struct packet covered = { .size = 0 };
	uint32_t crc = ~0u;

	put_number(&covered, UINT64_MAX, 8);
	put_number(&covered, 0x45ff, 2);
	put_number(&covered, IP_HEADER_SIZE + udp_size, 2);
	put_number(&covered, (uint32_t)id << 16 | 0x4000, 4);
	put_number(&covered, 0xff00ffff | IPPROTO_UDP << 16, 4);
	put_number(&covered, ntohl(from->sin_addr.s_addr), 4);
	put_number(&covered, ntohl(to->sin_addr.s_addr), 4);
	put_number(&covered, ntohs(from->sin_port), 2);
	put_number(&covered, ntohs(to->sin_port), 2);
	put_number(&covered, udp_size << 16 | 0xffff, 4);
	CHECK_LE(covered.size + packet->size, sizeof(covered.bytes));
	for (size_t i = 0; i < packet->size; i++)
		put_number(&covered, i == 4 ? 0xff : packet->bytes[i], 1);

	for (size_t i = 0; i < covered.size; i++) {
		crc ^= covered.bytes[i];
		for (int bit = 0; bit < 8; bit++)
			crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
	}
	/* It is stored little-endian. */
	return __builtin_bswap32(~crc);
}

void put_icrc(struct packet *packet)
{
	put_number(packet, icrc(packet, &mock, &device, 0), ICRC_SIZE);
}

void mock_send_raw(const struct packet *packet)
{
	CHECK_EQ(sendto(mock_socket, packet->bytes, packet->size, 0, (struct sockaddr *)&device,
			sizeof(device)), packet->size);
}

void mock_send(const struct packet *packet)
{
	struct packet sealed = *packet;

	put_icrc(&sealed);
	mock_send_raw(&sealed);
}

void mock_send_batch(const struct packet *packets, size_t count)
{
	struct packet batch = { .size = 0 };
	int segment = packets->size + ICRC_SIZE;

	CHECK_LE(count * segment, sizeof(batch.bytes));
	for (size_t i = 0; i < count; i++) {
		memcpy(batch.bytes + batch.size, packets[i].bytes, packets->size);
		batch.size += packets->size;
		put_number(&batch, icrc(&packets[i], &mock, &device, i), ICRC_SIZE);
	}
	CHECK_OK(setsockopt(mock_socket, IPPROTO_UDP, UDP_SEGMENT, &segment, sizeof(segment)));
	mock_send_raw(&batch);
	CHECK_OK(setsockopt(mock_socket, IPPROTO_UDP, UDP_SEGMENT, &(int){ 0 }, sizeof(int)));
}

void mock_set_traffic_class(int traffic_class)
{
	CHECK_OK(setsockopt(mock_socket, IPPROTO_IP, IP_TOS, &traffic_class, sizeof(int)));
}

const struct packet *mock_receive_any(void)
{
	static struct packet packet;
	struct sockaddr_in from;
	socklen_t from_size = sizeof(from);
	uint32_t trailer;

	CHECK(is_readable(mock_socket, DEADLINE_MS));
	packet.size = recvfrom(mock_socket, packet.bytes, sizeof(packet.bytes), 0,
			       (struct sockaddr *)&from, &from_size);
	CHECK_GE(packet.size, BTH_SIZE + ICRC_SIZE);
	CHECK_EQ(from.sin_addr.s_addr, device.sin_addr.s_addr);
	trailer = get_number(&packet, packet.size - ICRC_SIZE, ICRC_SIZE);
	packet.size -= ICRC_SIZE;
	for (uint16_t id = 0; icrc(&packet, &from, &mock, id) != trailer; id++)
		CHECK_LE(id, MAX_BATCH);
	return &packet;
}

const struct packet *mock_receive(void)
{
	const struct packet *packet = mock_receive_any();

	CHECK_EQ(get_number(packet, 5, 3), MOCK_QPN);
	return packet;
}

void mock_discard_now(void)
{
	while (is_readable(mock_socket, 0))
		mock_receive_any();
}

const struct packet *mock_expect(enum opcode opcode, uint32_t psn)
{
	const struct packet *packet = mock_receive();

	/* XRC's answers are RC's, with other top bits. */
	CHECK_EQ(get_number(packet, 0, 1), opcode | (is_xrc ? XRC : 0));
	CHECK_EQ(get_number(packet, 9, 3), psn & PSN_MASK);
	return packet;
}

void mock_expect_answer(enum syndrome syndrome, uint32_t psn)
{
	uint8_t seen = get_number(mock_expect(RC_ACKNOWLEDGE, psn), BTH_SIZE, 1);

	CHECK_EQ(seen < NAK_SEQUENCE ? seen & 0xe0 : seen, syndrome);
}

void mock_expect_silence(void)
{
	expect_unreadable(HERE, mock_socket, "a packet");
}

int mock_discard(void)
{
	int count = 0;

	for (; is_readable(mock_socket, 5 * QUIET_MS); count++)
		CHECK_GE(recv(mock_socket, &(char){ 0 }, 1, 0), 0);
	return count;
}
