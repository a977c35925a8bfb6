/* What bare, busy-polled sockets can do between the two addresses of the wire rows. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench.h"

#define CLIENT_ADDRESS "127.0.0.2"
#define SERVER_ADDRESS "127.0.0.3"

/* As many packets of the largest RoCE MTU as one call can send. */
#define SEGMENT 4096
#define BATCH (15 * SEGMENT)

/* Ends a process that would spin for ever on a lost datagram. */
#define TIMEOUT_S 100

/* One process's end of the path. */
struct end {
	int socket;
	struct sockaddr_in address, peer;
	/* 0 in the server. */
	pid_t child;
	/* It sleeps in recv if both share a core. */
	int recv_flags;
};

static void set_option(int socket, int level, int name, int value)
{
	if (setsockopt(socket, level, name, &value, sizeof(value)))
		err(1, "setsockopt %d", name);
}

static struct end bind_to(const char *address, int type)
{
	struct end end = { .socket = socket(AF_INET, type, 0) };
	socklen_t size = sizeof(end.address);

	end.address.sin_family = AF_INET;
	end.address.sin_addr.s_addr = inet_addr(address);
	if (bind(end.socket, (struct sockaddr *)&end.address, size) ||
	    getsockname(end.socket, (struct sockaddr *)&end.address, &size))
		err(1, "cannot bind %s", address);
	return end;
}

/* Forks, and returns in each process its own end. UDP sockets stay unconnected, as RoCE's do. */
static struct end open_path(const struct run *run, int type)
{
	struct end client = bind_to(CLIENT_ADDRESS, type), server = bind_to(SERVER_ADDRESS, type);

	client.peer = server.address;
	server.peer = client.address;
	if (type == SOCK_STREAM) {
		if (listen(server.socket, 1) ||
		    connect(client.socket, (struct sockaddr *)&client.peer, sizeof(client.peer)))
			err(1, "cannot connect");
		server.socket = accept(server.socket, NULL, NULL);
		set_option(client.socket, IPPROTO_TCP, TCP_NODELAY, 1);
		set_option(server.socket, IPPROTO_TCP, TCP_NODELAY, 1);
	}
	client.recv_flags = server.recv_flags = run->client_cpu == run->server_cpu ? 0 : MSG_DONTWAIT;
	client.child = fork_pinned(run);
	alarm(TIMEOUT_S);
	return client.child ? client : server;
}

static void put(const struct end *end, const void *data, size_t size)
{
	if (sendto(end->socket, data, size, 0, (struct sockaddr *)&end->peer, sizeof(end->peer)) < 0)
		err(1, "sendto");
}

static void take(const struct end *end, char *data, size_t size)
{
	for (size_t done = 0; done < size;) {
		ssize_t got = recv(end->socket, data + done, size - done, end->recv_flags);

		if (got > 0)
			done += got;
		else if (!got || errno != EAGAIN)
			err(1, "recv");
	}
}

static void round_trip(const struct end *end, char *data, size_t size)
{
	if (end->child)
		put(end, data, size);
	take(end, data, size);
	if (!end->child)
		put(end, data, size);
}

/* Returns the time at which both processes are ready. */
static double start(const struct end *end)
{
	round_trip(end, &(char){ 0 }, 1);
	return now_ns();
}

static void report(const struct end *end, double started, double messages)
{
	if (end->child) {
		printf("%f\n", (now_ns() - started) / messages);
		waitpid(end->child, NULL, 0);
	}
}

static void ping_pong(const struct run *run, int type)
{
	struct end end = open_path(run, type);
	char *data = alloc_pages(run->size);
	double started = start(&end);

	for (long i = 0; i < run->iterations; i++)
		round_trip(&end, data, run->size);
	report(&end, started, 2 * run->iterations);
}

static void udp_ping_pong(const struct run *run)
{
	ping_pong(run, SOCK_DGRAM);
}

static void tcp_ping_pong(const struct run *run)
{
	ping_pong(run, SOCK_STREAM);
}

/* Asks for a large receive buffer. Returns how many batches fill a third of what was granted. */
static long batches_per_credit(int socket)
{
	socklen_t size = sizeof(int);
	int granted;

	set_option(socket, SOL_SOCKET, SO_RCVBUF, 32 * BATCH);
	if (getsockopt(socket, SOL_SOCKET, SO_RCVBUF, &granted, &size))
		err(1, "getsockopt");
	return granted / BATCH / 3 ?: 1;
}

/* With GSO and GRO. The client stays within two credits, so that nothing is dropped. */
static void udp_stream(const struct run *run)
{
	struct end end = open_path(run, SOCK_DGRAM);
	long batches = batches_per_credit(end.socket);
	long credits = run->iterations * run->size / BATCH / batches + 2;
	char *data = alloc_pages(BATCH);
	double started;

	set_option(end.socket, IPPROTO_UDP, end.child ? UDP_SEGMENT : UDP_GRO, SEGMENT);
	started = start(&end);
	for (long credit = 0; credit < credits; credit++) {
		for (long i = 0; i < batches; i++) {
			if (end.child)
				put(&end, data, BATCH);
			else
				take(&end, data, BATCH);
		}
		if (!end.child)
			put(&end, data, 1);
		else if (credit)
			take(&end, data, 1);
	}
	if (end.child)
		take(&end, data, 1);
	report(&end, started, (double)credits * batches * BATCH / run->size);
}

static void tcp_stream(const struct run *run)
{
	struct end end = open_path(run, SOCK_STREAM);
	char *data = alloc_pages(run->size);
	double started = start(&end);

	for (long i = 0; i < run->iterations; i++) {
		if (end.child)
			put(&end, data, run->size);
		else
			take(&end, data, run->size);
	}
	round_trip(&end, data, 1);
	report(&end, started, run->iterations);
}

int main(int argc, char **argv)
{
	static const struct test tests[] = {
		{ "udp_ping_pong", udp_ping_pong },
		{ "tcp_ping_pong", tcp_ping_pong },
		{ "udp_stream", udp_stream },
		{ "tcp_stream", tcp_stream },
		{ NULL, NULL },
	};

	return bench_main(argc, argv, tests);
}
