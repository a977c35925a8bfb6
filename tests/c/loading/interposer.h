/* What a program can ask of interposer.c, which the test preloads. */
#ifndef INTERPOSER_H
#define INTERPOSER_H

struct hooked_call {
	const char *name;
	long arguments[3];
};

/* Called on either side of the next definition. */
extern void (*interposer_before)(const struct hooked_call *) __attribute__((weak));
extern void (*interposer_after)(const struct hooked_call *) __attribute__((weak));

/* Called inside malloc and its kin. */
extern void (*interposer_in_allocator)(void) __attribute__((weak));

/* How many of the calls in its own constructor came back to it. */
extern int interposer_early_calls __attribute__((weak));

#endif
