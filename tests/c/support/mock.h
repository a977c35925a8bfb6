/*
 * A RoCEv2 peer made of one UDP socket, which sends whatever a case tells it to. It is written
 * from the specification, and shares nothing with the device. Both are on the loopback interface.
 */
#ifndef SUPPORT_MOCK_H
#define SUPPORT_MOCK_H

#include "test.h"

#define DEVICE_ADDRESS "127.0.0.2"
#define MOCK_ADDRESS "127.0.0.3"
#define MOCK_QPN 0x123456

#define BTH_SIZE 12
#define RETH_SIZE 16
#define AETH_SIZE 4
#define ICRC_SIZE 4

enum opcode {
	RC_SEND_FIRST = 0x00,
	RC_SEND_MIDDLE = 0x01,
	RC_SEND_LAST = 0x02,
	RC_SEND_ONLY = 0x04,
	RC_WRITE_FIRST = 0x06,
	RC_WRITE_MIDDLE = 0x07,
	RC_WRITE_LAST = 0x08,
	RC_WRITE_ONLY = 0x0a,
	RC_READ_REQUEST = 0x0c,
	RC_READ_RESPONSE_FIRST = 0x0d,
	RC_READ_RESPONSE_MIDDLE = 0x0e,
	RC_READ_RESPONSE_LAST = 0x0f,
	RC_READ_RESPONSE_ONLY = 0x10,
	RC_ACKNOWLEDGE = 0x11,
	RC_ATOMIC_ACKNOWLEDGE = 0x12,
	RC_FETCH_ADD = 0x14,
	RC_SEND_LAST_WITH_INV = 0x16,
	UC_WRITE_ONLY = 0x2a,
	CNP = 0x81,
	/* Added to an RC opcode. */
	XRC = 0xa0,
};

/* The first byte of an AETH. An ACK adds a credit count, and an RNR NAK a timer. */
enum syndrome {
	ACK = 0x00,
	RNR_NAK = 0x20,
	NAK_SEQUENCE = 0x60,
	NAK_INVALID_REQUEST = 0x61,
	NAK_ACCESS = 0x62,
};

/* A UDP payload. */
struct packet {
	uint8_t bytes[16 * KIB];
	size_t size;
};

/* An endpoint in RTS that is connected to the mock. The first PSN in both directions is `psn`. */
struct endpoint *connect_to_mock(const struct options *options, uint32_t psn);

/* The same for an endpoint whose QP is in RESET. */
struct endpoint *face_mock(struct endpoint *ep, uint32_t psn);

/* For a case with no endpoint. */
void mock_start(void);
/* Moves the mock to another address of the loopback interface. */
void mock_bind(const char *address);

/* Starts a packet with a BTH that asks for an ACK. It lasts until the next call. */
struct packet *packet_to(const struct endpoint *ep, enum opcode opcode, uint32_t psn);

/* The same with `payload` bytes of pattern 1, and with a RETH for a range of the buffer first. */
struct packet *with_payload(const struct endpoint *ep, enum opcode opcode, uint32_t psn,
			    size_t payload);
struct packet *rdma(const struct endpoint *ep, enum opcode opcode, uint32_t psn,
		    size_t offset, uint32_t length, size_t payload);

/* Each appends to the packet. Numbers are big-endian. */
void put_number(struct packet *packet, uint64_t value, size_t size);
void put_pattern(struct packet *packet, size_t size, uint64_t seed);
void put_icrc(struct packet *packet);

uint64_t get_number(const struct packet *packet, size_t offset, size_t size);

/* Sends the packet with an ICRC added, or just as it is. */
void mock_send(const struct packet *packet);
void mock_send_raw(const struct packet *packet);

/* Sends packets of one size so that they arrive together. */
void mock_send_batch(const struct packet *packets, size_t count);

void mock_set_traffic_class(int traffic_class);

/* The next packet, which must be for the mock's QP and have a correct ICRC. */
const struct packet *mock_receive(void);
/* The same for any QP. */
const struct packet *mock_receive_any(void);

/* It must also have this opcode and PSN. */
const struct packet *mock_expect(enum opcode opcode, uint32_t psn);

/* The same for an ACK or a NAK. */
void mock_expect_answer(enum syndrome syndrome, uint32_t psn);

void mock_expect_silence(void);

/* Takes packets until there is silence, and returns how many. */
int mock_discard(void);
/* Takes those that have arrived. */
void mock_discard_now(void);

#endif
