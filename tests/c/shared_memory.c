/* Memory that is already shared carries data, the mapped way if a peer can reopen it. */
#include <fcntl.h>
#include <sys/shm.h>

#include "support/pages.h"
#include "support/remote.h"

#define SIZE (64 * KIB)

static char path[] = "/dev/shm/softhca-test-XXXXXX";

/* Maps the second half of a new file, so that the mapping's offset matters. */
static uint8_t *map_file(int file)
{
	void *memory;

	CHECK_OK(ftruncate(file, 2 * SIZE));
	memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, SIZE);
	CHECK(memory != MAP_FAILED);
	return memory;
}

static void check_region(struct endpoint *ep, uint8_t *memory, size_t margin)
{
	struct ibv_mr *mr;

	memset(memory, BLANK, SIZE);
	mr = register_memory(ep, memory + margin, SIZE - 2 * margin);
	CHECK_CARRIES_DATA(ep, mr);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_BLANK(memory, margin);
	CHECK_BLANK(memory + SIZE - margin, margin);
	CHECK_EQ(count_adopted(memory, SIZE), 0);
}

static void check_mapped_way(struct endpoint *ep, uint8_t *memory)
{
	check_region(ep, memory, 100);
	remote_call(ep, forbid_copies, NULL);
	check_region(ep, memory, PAGE);
}

TEST(tmpfs_file_is_mapped)
{
	struct endpoint *ep = with_remote(OPTIONS());

	check_mapped_way(ep, map_file(mkstemp(path)));
	CHECK_OK(unlink(path));
}

TEST(sysv_segment_is_mapped)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int segment = shmget(IPC_PRIVATE, SIZE, 0600);
	uint8_t *memory = shmat(segment, NULL, 0);

	CHECK_OK(shmctl(segment, IPC_RMID, NULL));
	check_mapped_way(ep, memory);
}

TEST(unlinked_file_carries_data)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int file = mkstemp(path);

	CHECK_OK(unlink(path));
	check_region(ep, map_file(file), 100);
}

TEST(file_replaced_after_registration_is_not_confused)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *mr = register_memory(ep, map_file(mkstemp(path)), SIZE);
	uint8_t *replacement;

	CHECK_OK(unlink(path));
	replacement = map_file(open(path, O_RDWR | O_CREAT | O_EXCL, 0600));
	CHECK_CARRIES_DATA(ep, mr);
	CHECK_OK(unlink(path));
	CHECK_FILLED(replacement, SIZE, 0);
}

/* Touching such a page raises SIGBUS, which would kill whichever peer had mapped it. */
TEST(pages_past_the_end_of_a_file_are_refused)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int file = mkstemp(path);
	uint8_t *memory = map_file(file);
	int error;

	CHECK_OK(ftruncate(file, SIZE + SIZE / 2));
	CHECK_CARRIES_DATA(ep, register_memory(ep, memory, SIZE / 2));
	error = ibv_reg_mr(ep->pd, memory, SIZE, ACCESS_ALL) ? 0 : errno;
	CHECK_OK(unlink(path));
	CHECK_EQ(error, EFAULT);
}

TEST(disk_file_carries_data)
{
	check_region(with_remote(OPTIONS()), map_file(open("file", O_RDWR | O_CREAT, 0600)), 100);
}
