/* Makes pages, and tells what the kernel knows of them. */
#ifndef SUPPORT_PAGES_H
#define SUPPORT_PAGES_H

#include <sys/mman.h>

#include "endpoint.h"

#define PAGE ((size_t)sysconf(_SC_PAGESIZE))

/* Private anonymous memory, untouched, at `address` unless that is NULL. */
uint8_t *map_pages(void *address, size_t size);

/* The same, anywhere, holding a pattern. */
uint8_t *map_pattern(size_t size, uint64_t seed);

/* Changes the protection where no hook can see, so that the device faults on the pages. */
void protect_unseen(void *address, size_t size, int protection);

/* Registers with all rights. */
struct ibv_mr *register_memory(const struct endpoint *ep, void *address, size_t size);

/* The same, for memory that must become adopted. */
#define ADOPT(ep, address, size) adopt(HERE, ep, address, size)
struct ibv_mr *adopt(const char *where, const struct endpoint *ep, void *address, size_t size);

/* How many mappings overlap the range, and how many of those share the device's memory file. */
size_t count_mappings(const void *address, size_t size);
size_t count_adopted(const void *address, size_t size);

bool is_adopted(const void *address);

/* Whether the page has this flag in the VmFlags line of /proc/self/smaps. */
bool has_vm_flag(const void *address, const char *flag);

size_t resident_pages(void *address, size_t size);

/* How much memory this process's segment takes, with the pages that it has adopted. */
long segment_bytes(void);

/* Whether `softhca status` shows the region with a way that starts with this text. */
bool region_is(const struct ibv_mr *mr, const char *way);

/* Makes the process multi-threaded for good. */
void start_idle_thread(void);

#endif
