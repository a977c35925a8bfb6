/* Asks the harness and the command for what verbs cannot do. */
#include <inttypes.h>
#include <stdarg.h>

#include "host.h"

void administer(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vprintf(format, args);
	va_end(args);
	putchar('\n');
	CHECK_OK(fflush(stdout));
	WAIT_UNTIL(!unlink("administered"));
}

bool is_set(const char *variable)
{
	const char *value = getenv(variable);

	return value && *value && strcmp(value, "0");
}

uint64_t counter(const char *name)
{
	FILE *status = MUST(popen("softhca status", "re"));
	uint64_t value, wanted = UINT64_MAX;
	char line[200], word[50];

	while (fgets(line, sizeof(line), status))
		if (sscanf(line, "%49s %" SCNu64, word, &value) == 2 && !strcmp(word, name))
			wanted = value;
	CHECK_OK(pclose(status));
	if (wanted == UINT64_MAX)
		FAIL("softhca status has no counter %s", name);
	return wanted;
}
