/* Reports a failed or skipped case. */
#include <stdarg.h>

#include "check.h"

#define EXIT_SKIPPED 77

bool extended_api;

static __thread char latest_note[200];

void note(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(latest_note, sizeof(latest_note), format, args);
	va_end(args);
}

void fail_at(const char *where, const char *format, ...)
{
	char message[500];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	fprintf(stderr, "%s: %s [pid %d%s%s%s]\n", where, message, getpid(),
		extended_api ? ", extended API" : "", latest_note[0] ? ", " : "", latest_note);
	_exit(1);
}

void skip(const char *reason)
{
	fprintf(stderr, "%s\n", reason);
	_exit(EXIT_SKIPPED);
}
