/* One side of a connection: an open device with a QP, its CQs and a buffer. */
#ifndef SUPPORT_ENDPOINT_H
#define SUPPORT_ENDPOINT_H

#include "buffer.h"
#include "peer.h"

#define PORT 1
#define QKEY 0x11223344
#define GRH_SIZE sizeof(struct ibv_grh)
#define RNR_RETRY_FOR_EVER 7

struct options {
	enum ibv_qp_type type;
	/* The buffer: see buffer_create(). */
	size_t size, misalign;
	int mr_access;
	/* Both queues. Each CQ has room for a full queue. */
	uint32_t depth, max_sge, max_inline;
	bool signal_all;
	/* Gives both CQs one completion channel. Their cq_context is the endpoint. */
	bool channel;
	/* With extended_api: what the CQs and the QP offer beyond the usual. */
	uint64_t wc_flags, send_ops;
	/* Addresses by LID, with no GRH, instead of by the GID at gid_index. */
	bool no_grh;
	int gid_index, pkey_index, qp_access;
	enum ibv_mtu mtu;
	uint8_t traffic_class, hop_limit;
	uint8_t timeout, retry_cnt, rnr_retry, min_rnr_timer;
};

/* Long enough for a busy machine, unless ACK_TIMEOUT is set, as it is where packets get lost. */
uint8_t usual_timeout(void) __attribute__((pure));

/* The defaults, less what the arguments override: OPTIONS(.type = IBV_QPT_UD, .depth = 4). */
#define OPTIONS(...)                                                                             \
	(&(struct options){ .type = IBV_QPT_RC, .size = 64 * KIB, .mr_access = ACCESS_ALL,       \
			    .depth = 64, .max_sge = 4, .max_inline = 64,                         \
			    .qp_access = ACCESS_REMOTE, .mtu = IBV_MTU_1024, .hop_limit = 64,    \
			    .retry_cnt = 7, .rnr_retry = RNR_RETRY_FOR_EVER, .min_rnr_timer = 1, \
			    .timeout = usual_timeout(), __VA_ARGS__ })

/* What one side must know to reach the other's QP and buffer. */
struct address {
	union ibv_gid gid;
	uint64_t addr;
	uint32_t rkey, qpn, psn;
	uint16_t lid;
};

struct endpoint {
	struct options options;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_qp *qp;
	struct buffer buffer;

	/* Set by connecting. */
	struct peer *peer;
	struct address remote;
	struct ibv_ah *ah;
	uint32_t connections;
	/* True in the parent, which can stop or kill the other side. */
	bool initiator;
};

/* Opens softhca0. */
struct ibv_context *open_device(void);

/* Forks, and returns in each process an endpoint in RTS that is connected to the other's. */
struct endpoint *connect_pair(const struct options *options);

/* Opens the device and makes everything. The QP is in RESET. */
struct endpoint *endpoint_open(const struct options *options);

/* Moves the QP from any state through RESET to RTS. The peer must call it too. */
void endpoint_connect(struct endpoint *ep, struct peer *peer);

/* Destroys everything and checks the buffer's guards. A case need not call it. */
void endpoint_close(struct endpoint *ep);

/* The steps of the above, for cases that replace or vary one. */
struct ibv_cq *create_cq(struct endpoint *ep, int entries);
struct ibv_qp_init_attr_ex qp_init_attr(const struct endpoint *ep);
struct ibv_qp *create_qp(const struct endpoint *ep);
struct address endpoint_address(const struct endpoint *ep);
void exchange_addresses(struct endpoint *ep, struct peer *peer);
struct ibv_ah_attr path_to_remote(const struct endpoint *ep);

/* Fills in the attributes for the usual move into `state`, and returns the required mask. */
int qp_attr_for(const struct endpoint *ep, enum ibv_qp_state state, struct ibv_qp_attr *attr);

/* Makes that one move, which must succeed. */
void move_qp(struct endpoint *ep, enum ibv_qp_state state);

/* Moves the QP through RESET, INIT and RTR to RTS, facing ep->remote. */
void bring_up(struct endpoint *ep);

enum ibv_qp_state qp_state(struct ibv_qp *qp);

#endif
