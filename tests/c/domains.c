/* Thread domains, and parent domains with their allocators. */
#include "support/remote.h"
#include "support/srq.h"

#define SPARE 64

struct allocator {
	enum { OWN_MEMORY, USE_DEFAULT, OUT_OF_MEMORY } answer;
	int calls, outstanding;
};

/* Sits at the start of a block, before the part that is handed out. */
struct header {
	void *block;
	size_t size;
	uint64_t resource_type;
};

/* Hands out zeroed memory, as the manual demands, with guard bytes behind it. */
static void *allocate(struct ibv_pd *pd, void *pd_context, size_t size, size_t alignment,
		      uint64_t resource_type)
{
	struct allocator *allocator = pd_context;
	size_t lead = alignment > SPARE ? alignment : SPARE;
	uint8_t *block;

	CHECK(alignment && !(alignment & (alignment - 1)));
	allocator->calls++;
	if (allocator->answer != OWN_MEMORY)
		return allocator->answer == USE_DEFAULT ? IBV_ALLOCATOR_USE_DEFAULT : NULL;

	CHECK_OK(posix_memalign((void **)&block, lead, lead + size + SPARE));
	((struct header *)(block + lead))[-1] = (struct header){ block, size, resource_type };
	memset(block + lead + size, BLANK, SPARE);
	allocator->outstanding++;
	return memset(block + lead, 0, size);
}

static void release(struct ibv_pd *pd, void *pd_context, void *memory, uint64_t resource_type)
{
	struct allocator *allocator = pd_context;
	struct header *header = (struct header *)memory - 1;

	CHECK_GE(--allocator->outstanding, 0);
	CHECK_EQ(header->resource_type, resource_type);
	CHECK_BLANK((uint8_t *)memory + header->size, SPARE);
	free(header->block);
}

static struct ibv_pd *parent_domain(struct ibv_pd *pd, struct ibv_td *td,
				    struct allocator *allocator)
{
	struct ibv_parent_domain_init_attr attr = {
		.pd = pd, .td = td, .alloc = allocate, .free = release, .pd_context = allocator
	};

	if (allocator)
		attr.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS |
				 IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
	return MUST(ibv_alloc_parent_domain(pd->context, &attr));
}

static struct ibv_td *thread_domain(struct ibv_context *context)
{
	return MUST(ibv_alloc_td(context, &(struct ibv_td_init_attr){}));
}

static struct ibv_cq *create_cq_in(struct ibv_pd *parent)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = 64,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
		.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
		.parent_domain = parent,
	};

	return ibv_cq_ex_to_cq(MUST(ibv_create_cq_ex(parent->context, &attr)));
}

/* Makes each kind of queue in the parent domain, moves data both ways, and destroys them. */
static void use_parent_domain(const struct endpoint *base, struct ibv_pd *parent)
{
	struct endpoint inside = *base, *ep;
	struct ibv_srq *srq;

	inside.pd = parent;
	inside.send_cq = inside.recv_cq = create_cq_in(parent);
	srq = create_srq(&inside);
	ep = endpoint_on_srq(&inside, srq);
	remote_connect(ep, base->peer);

	/* The buffer is registered in the protection domain itself. */
	for (uint64_t id = 0; id < 3 * ep->options.depth; id++) {
		CHECK_OK(post_srq_recv(ep, srq, id, 0, 100));
		REMOTE_SENDS(ep, 100, id);
		EXPECT_SUCCESS(ep->recv_cq, id);
		memset(ep->buffer.data, BLANK, 100);
		post_op(ep, IBV_WR_RDMA_READ, id, 0, 100);
		EXPECT_SUCCESS(ep->send_cq, id);
		CHECK_ONLY_PATTERN(&ep->buffer, 0, 100, id);
	}

	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_OK(ibv_destroy_srq(srq));
	CHECK_EQ(ibv_dealloc_pd(parent), EBUSY);
	CHECK_OK(ibv_destroy_cq(inside.send_cq));
	CHECK_OK(ibv_dealloc_pd(parent));
}

TEST_EACH_API(single_threaded_objects_carry_data, each_mode)
{
	struct endpoint *ep = with_remote(OPTIONS());

	use_parent_domain(ep, parent_domain(ep->pd, thread_domain(ep->context), NULL));
}

TEST(allocator_is_used_and_paid_back)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct allocator allocators[] = { { OWN_MEMORY }, { USE_DEFAULT } };

	FOR_EACH(allocator, allocators) {
		use_parent_domain(ep, parent_domain(ep->pd, NULL, allocator));
		CHECK_GE(allocator->calls, 1);
		CHECK_EQ(allocator->outstanding, 0);
	}
}

TEST(allocator_can_fail)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_qp_init_attr_ex attr = qp_init_attr(ep);

	attr.pd = parent_domain(ep->pd, NULL, &(struct allocator){ OUT_OF_MEMORY });
	CHECK_REFUSED(ibv_create_qp_ex(ep->context, &attr), ENOMEM);
	CHECK_OK(ibv_dealloc_pd(attr.pd));
	endpoint_close(ep);
}

TEST(region_in_a_parent_domain_serves_its_base)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_pd *parent = parent_domain(ep->pd, NULL, NULL);

	CHECK_CARRIES_DATA(ep, buffer_create(parent, 8 * KIB, 0, ACCESS_ALL).mr);
	CHECK_EQ(ibv_dealloc_pd(parent), EBUSY);
}

TEST(parent_domain_holds_its_parts)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_td *td = thread_domain(context);
	struct ibv_pd *parent = parent_domain(pd, td, NULL);
	struct ibv_parent_domain_init_attr no_pd = { .td = td };
	struct ibv_parent_domain_init_attr unknown = { .pd = pd, .comp_mask = 1 << 20 };

	CHECK_REFUSED(ibv_alloc_parent_domain(context, &no_pd), EINVAL);
	CHECK_REFUSED(ibv_alloc_parent_domain(context, &unknown), EINVAL);
	CHECK_REFUSED(ibv_alloc_td(context, &(struct ibv_td_init_attr){ .comp_mask = 1 }), EINVAL);

	CHECK_EQ(ibv_dealloc_td(td), EBUSY);
	CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
	CHECK_OK(ibv_dealloc_pd(parent));
	CHECK_OK(ibv_dealloc_td(td));
	CHECK_OK(ibv_dealloc_pd(pd));
}
