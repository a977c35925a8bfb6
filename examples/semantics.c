/* Prints what each type of queue pair promises about order and size. */
#include <stdio.h>

#include "endpoint.h"

#define ORDER(name) { SOFTHCADV_QP_ORDER_##name, #name }

/* "XAY": an X cannot pass a Y that was posted before it. R is read, W write, S send. */
static const struct {
	uint32_t bit;
	const char *name;
} orders[] = {
	ORDER(ATOMIC_RAR), ORDER(ATOMIC_RAW), ORDER(ATOMIC_WAR), ORDER(ATOMIC_WAW),
	ORDER(RDMA_RAR), ORDER(RDMA_RAW), ORDER(RDMA_WAR), ORDER(RDMA_WAW),
	ORDER(RAS), ORDER(SAR), ORDER(SAS), ORDER(SAW), ORDER(WAS),
	ORDER(RAR), ORDER(RAW), ORDER(WAR), ORDER(WAW),
};

static void print_semantics(struct ibv_context *context, enum ibv_qp_type type, const char *name)
{
	struct softhcadv_qp_semantics semantics;

	check(softhcadv_query_qp_semantics(context, type, 1, 0, &semantics, sizeof(semantics)),
	      "softhcadv_query_qp_semantics");

	printf("%s\n  ordered:", name);
	for (size_t i = 0; i < sizeof(orders) / sizeof(orders[0]); i++)
		if (semantics.msg_order & orders[i].bit)
			printf(" %s", orders[i].name);
	printf("%s\n", semantics.msg_order ? "" : " nothing");
	printf("  data ordered up to: RAW %u, WAR %u, WAW %u bytes\n", semantics.max_rdma_raw_size,
	       semantics.max_rdma_war_size, semantics.max_rdma_waw_size);
	printf("  largest packet: %u bytes\n", semantics.max_pdu);
	printf("  immediate data: %u bits%s\n", semantics.imm_data_size,
	       semantics.usage_flags & SOFTHCADV_QP_USAGE_IMM_DATA_RQ ? ", takes a receive" : "");
}

int main(void)
{
	struct ibv_context *context = open_softhca();

	print_semantics(context, IBV_QPT_RC, "RC");
	print_semantics(context, IBV_QPT_UC, "UC");
	print_semantics(context, IBV_QPT_UD, "UD");
	return ibv_close_device(context);
}
