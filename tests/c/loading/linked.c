/* A program linked with -lsofthca, whose provider is loaded before libibverbs asks for it. */
#include <infiniband/softhcadv.h>

#include "support/remote.h"

static int count_supported(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	int count = 0;

	for (int i = 0; list && list[i]; i++)
		count += softhcadv_is_supported(list[i]);
	return count;
}

TEST(has_one_working_device)
{
	struct endpoint *ep = with_remote(OPTIONS());
	void *data = MUST(softhcadv_alloc(ep->context, KIB));

	CHECK_EQ(count_supported(), 1);
	CHECK_CARRIES_DATA(ep, MUST(ibv_reg_mr(ep->pd, data, KIB, ACCESS_ALL)));
}

TEST(has_no_device)
{
	CHECK_EQ(count_supported(), 0);
}
