/* Times RDMA writes of growing size with the device's clock and completion timestamps. */
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "endpoint.h"

#define MAX_SIZE (1 << 20)

static uint64_t device_ticks(struct ibv_context *context)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	check(ibv_query_rt_values_ex(context, &values), "ibv_query_rt_values_ex");
	return values.raw_clock.tv_sec * 1000000000ULL + values.raw_clock.tv_nsec;
}

/* The stamp is of the moment that the work finished, however late it is polled. */
static uint64_t completion_ticks(struct ibv_cq_ex *cq)
{
	struct ibv_poll_cq_attr attr = { 0 };
	uint64_t ticks;
	int error;

	do
		error = ibv_start_poll(cq, &attr);
	while (error == ENOENT);
	check(error, "ibv_start_poll");
	if (cq->status != IBV_WC_SUCCESS)
		errx(1, "the write failed: %s", ibv_wc_status_str(cq->status));
	ticks = ibv_wc_read_completion_ts(cq);
	ibv_end_poll(cq);
	return ticks;
}

int main(void)
{
	struct ibv_context *context = open_softhca();
	struct ibv_cq_init_attr_ex attr = {
		.cqe = QUEUE_DEPTH,
		.wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
	};
	struct ibv_cq_ex *cq = check_new(ibv_create_cq_ex(context, &attr), "ibv_create_cq_ex");
	char *buffer = check_new(softhcadv_alloc(context, 2 * MAX_SIZE), "softhcadv_alloc");
	struct ibv_device_attr_ex device;
	struct endpoint self;

	check(ibv_query_device_ex(context, NULL, &device), "ibv_query_device_ex");

	/* One queue pair, connected to itself, copies the buffer's first half to its second. */
	memset(buffer, 1, 2 * MAX_SIZE);
	endpoint_init(&self, ibv_cq_ex_to_cq(cq), buffer, 2 * MAX_SIZE);
	endpoint_connect(&self, &self.address);

	for (uint32_t size = 1; size <= MAX_SIZE; size *= 16) {
		uint64_t posted = device_ticks(context), ticks;

		ibv_wr_start(self.qp_ex);
		self.qp_ex->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(self.qp_ex, self.mr->rkey, (uintptr_t)buffer + MAX_SIZE);
		ibv_wr_set_sge(self.qp_ex, self.mr->lkey, (uintptr_t)buffer, size);
		check(ibv_wr_complete(self.qp_ex), "ibv_wr_complete");

		ticks = (completion_ticks(cq) - posted) & device.completion_timestamp_mask;
		/* hca_core_clock is in kHz. */
		printf("%7u bytes: %.0f ns\n", size, ticks * 1e6 / device.hca_core_clock);
	}
	return 0;
}
