/* Gives an endpoint a shared receive queue, of the basic or the XRC kind. */
#ifndef SUPPORT_SRQ_H
#define SUPPORT_SRQ_H

#include "endpoint.h"

/* With the endpoint's depth and max_sge. */
struct ibv_srq *create_srq(const struct endpoint *ep);

/* The same, in a domain. It completes on the endpoint's receive CQ. */
struct ibv_srq *create_xrc_srq(const struct endpoint *ep, struct ibv_xrcd *xrcd);

uint32_t srq_number(struct ibv_srq *srq);

/* Opens the domain tied to a file, which is made if need be, or a private one if `path` is NULL. */
struct ibv_xrcd *open_domain(struct ibv_context *context, const char *path, int oflags);

/* Each returns a copy of the endpoint that has a new QP, in RESET. */
struct endpoint *endpoint_on_srq(const struct endpoint *ep, struct ibv_srq *srq);
struct endpoint *endpoint_in_domain(const struct endpoint *ep, struct ibv_xrcd *xrcd);
struct endpoint *endpoint_with(const struct endpoint *ep, struct ibv_qp_init_attr_ex *attr);

/* Posts a receive for a range of the endpoint's buffer. Returns 0 or an errno. */
int post_srq_recv(const struct endpoint *ep, struct ibv_srq *srq, uint64_t wr_id, size_t offset,
		  size_t length);

#endif
