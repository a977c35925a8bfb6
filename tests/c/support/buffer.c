/* Guarded buffers and seeded patterns. */
#include "buffer.h"

static size_t guard_size(void)
{
	return sysconf(_SC_PAGESIZE);
}

struct buffer buffer_create(struct ibv_pd *pd, size_t size, size_t misalign, int access)
{
	size_t total = guard_size() + misalign + size + guard_size();
	struct buffer buffer = { .size = size };
	void *block;

	CHECK_OK(posix_memalign(&block, guard_size(), total));
	buffer.block = memset(block, BLANK, total);
	buffer.data = buffer.block + guard_size() + misalign;
	buffer.mr = MUST(ibv_reg_mr(pd, buffer.data, size, access));
	return buffer;
}

void buffer_destroy(struct buffer *buffer)
{
	if (buffer->mr)
		CHECK_OK(ibv_dereg_mr(buffer->mr));
	CHECK_GUARDS(buffer);
	free(buffer->block);
}

struct ibv_sge buffer_sge(const struct buffer *buffer, size_t offset, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)buffer->data + offset, length, buffer->mr->lkey };
}

static inline uint8_t pattern_byte(uint64_t seed, size_t position)
{
	uint64_t mixed = ((seed << 32) + position + 1) * 0x9e3779b97f4a7c15;
	uint8_t byte = ((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93) >> 56;

	return byte == BLANK ? 0 : byte;
}

void fill_pattern(void *data, size_t size, uint64_t seed)
{
	uint8_t *bytes = data;

	for (size_t i = 0; i < size; i++)
		bytes[i] = pattern_byte(seed, i);
}

void check_pattern(const char *where, const void *data, size_t size, uint64_t seed)
{
	const uint8_t *bytes = data;

	for (size_t i = 0; i < size; i++)
		if (bytes[i] != pattern_byte(seed, i))
			fail_at(where, "byte %zu of %zu is %#x, wanted the pattern's %#x", i, size,
				bytes[i], pattern_byte(seed, i));
}

static void check_range(const char *where, const char *name, const uint8_t *bytes, size_t size,
			uint8_t byte)
{
	if (!size || (bytes[0] == byte && !memcmp(bytes, bytes + 1, size - 1)))
		return;
	for (size_t i = 0; i < size; i++)
		if (bytes[i] != byte)
			fail_at(where, "byte %zu of the %zu %s is %#x, wanted %#x", i, size, name,
				bytes[i], byte);
	fail_at(where, "the bytes %s are changing", name);
}

void check_filled(const char *where, const void *data, size_t size, uint8_t byte)
{
	check_range(where, "checked", data, size, byte);
}

void check_guards(const char *where, const struct buffer *buffer)
{
	check_range(where, "before the buffer", buffer->block, buffer->data - buffer->block, BLANK);
	check_range(where, "after the buffer", buffer->data + buffer->size, guard_size(), BLANK);
}

void check_only_pattern(const char *where, const struct buffer *buffer, size_t offset, size_t size,
			uint64_t seed)
{
	size_t end = offset + size;

	check_pattern(where, buffer->data + offset, size, seed);
	check_range(where, "before the message", buffer->data, offset, BLANK);
	check_range(where, "after the message", buffer->data + end, buffer->size - end, BLANK);
	check_guards(where, buffer);
}
