/*
 * Another library that hooks libc, and comes after the preload. It counts the calls that reach it,
 * and lets the program run code inside them, as a registration cache does.
 */
#include <dlfcn.h>
#include <stddef.h>
#include <sys/mman.h>

#include "interposer.h"

void (*interposer_before)(const struct hooked_call *), (*interposer_after)(const struct hooked_call *);
void (*interposer_in_allocator)(void);
int interposer_early_calls;

/* Six words cover the arguments of every function here, and one its result. */
#define HOOK(function)                                                              \
	long hook_##function(long, long, long, long, long, long) __asm__(#function); \
	long hook_##function(long a, long b, long c, long d, long e, long f)        \
	{                                                                           \
		struct hooked_call call = { #function, { a, b, c } };               \
		typeof(&hook_##function) next = dlsym(RTLD_NEXT, #function);        \
		long result;                                                        \
                                                                                    \
		if (interposer_before)                                              \
			interposer_before(&call);                                   \
		result = next(a, b, c, d, e, f);                                    \
		if (interposer_after)                                               \
			interposer_after(&call);                                    \
		return result;                                                      \
	}

HOOK(madvise)
HOOK(mprotect)
HOOK(munmap)
HOOK(mlockall)
HOOK(write)
HOOK(socket)
HOOK(open)
HOOK(access)
HOOK(opendir)
HOOK(readlink)
HOOK(realpath)

/* An allocator unmaps memory from inside these. `dlsym` cannot be used there. */
#define ALLOCATOR_HOOK(function)                                             \
	long __libc_##function(long, long);                                  \
	long hook_##function(long, long) __asm__(#function);                 \
	long hook_##function(long a, long b)                                 \
	{                                                                    \
		if (interposer_in_allocator)                                 \
			interposer_in_allocator();                           \
		return __libc_##function(a, b);                              \
	}

ALLOCATOR_HOOK(malloc)
ALLOCATOR_HOOK(calloc)
ALLOCATOR_HOOK(realloc)
ALLOCATOR_HOOK(free)

static void count(const struct hooked_call *call)
{
	interposer_early_calls++;
}

/* This runs before the preload's constructor. UCX tries out its hooks at this point. */
__attribute__((constructor)) static void try_out(void)
{
	interposer_before = count;
	madvise(NULL, 0, MADV_DONTNEED);
	interposer_before = NULL;
}
