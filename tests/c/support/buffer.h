/* Registered memory between guard bytes, and data that shows any misplaced byte. */
#ifndef SUPPORT_BUFFER_H
#define SUPPORT_BUFFER_H

#include <infiniband/verbs.h>

#include "check.h"

#define ACCESS_REMOTE (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define ACCESS_ALL (IBV_ACCESS_LOCAL_WRITE | ACCESS_REMOTE)

/* What a new buffer and its guards hold. A pattern never contains it. */
#define BLANK 0xa5

struct buffer {
	uint8_t *data;
	size_t size;
	struct ibv_mr *mr;
	/* The heap block, with at least a page of guard bytes on each side of the data. */
	uint8_t *block;
};

/* Registers `size` bytes of heap that start `misalign` bytes into a page. */
struct buffer buffer_create(struct ibv_pd *pd, size_t size, size_t misalign, int access);

/* Deregisters, unless mr is NULL, then checks the guards and frees. */
void buffer_destroy(struct buffer *buffer);

struct ibv_sge buffer_sge(const struct buffer *buffer, size_t offset, size_t length);

/* Pseudo-random bytes that depend only on the seed and the position. */
void fill_pattern(void *data, size_t size, uint64_t seed);

#define CHECK_PATTERN(data, size, seed) check_pattern(HERE, data, size, seed)
#define CHECK_FILLED(data, size, byte) check_filled(HERE, data, size, byte)
#define CHECK_BLANK(data, size) CHECK_FILLED(data, size, BLANK)
#define CHECK_GUARDS(buffer) check_guards(HERE, buffer)

/* The pattern is at `offset`, and every other byte of the buffer and its guards is blank. */
#define CHECK_ONLY_PATTERN(buffer, offset, size, seed) \
	check_only_pattern(HERE, buffer, offset, size, seed)

/* The whole buffer and its guards are blank. */
#define CHECK_UNTOUCHED(buffer) CHECK_ONLY_PATTERN(buffer, 0, 0, 0)

void check_pattern(const char *where, const void *data, size_t size, uint64_t seed);
void check_filled(const char *where, const void *data, size_t size, uint8_t byte);
void check_guards(const char *where, const struct buffer *buffer);
void check_only_pattern(const char *where, const struct buffer *buffer, size_t offset, size_t size,
			uint64_t seed);

#endif
