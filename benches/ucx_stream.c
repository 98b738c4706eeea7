// probe.c's stream on UCX, for what ucx_perftest can't do: acknowledged windows, and several buffers.
// Usage: [BUFFERS=N] [REWRITE=1] ucx_stream SIZE COUNT      Prints messages per second.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define WANT(cond) do { if (!(cond)) fprintf(stderr, "failed: %s\n", #cond), _exit(1); } while (0)
enum { WINDOW = 64, TAG = 1, ADDRESS_ROOM = 4096 };

static const ucp_request_param_t plain;
static ucp_worker_h worker;
static ucp_ep_h ep;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void finish(void *request) {
    if (!request) return;
    WANT(!UCS_PTR_IS_ERR(request));
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    WANT(status == UCS_OK);
    ucp_request_free(request);
}

static void *tx(void *data, size_t size) { return ucp_tag_send_nbx(ep, data, size, TAG, &plain); }
static void *rx(void *data, size_t size) { return ucp_tag_recv_nbx(worker, data, size, TAG, -1, &plain); }

static void connect_over(int link) {
    ucp_context_h context;
    ucp_address_t *address;
    size_t len;
    static char theirs[ADDRESS_ROOM];
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    WANT(!ucp_init(&wanted, NULL, &context) && !ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    WANT(!ucp_worker_get_address(worker, &address, &len) && len <= sizeof theirs);
    WANT(write(link, address, len) > 0 && read(link, theirs, sizeof theirs) > 0);
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs};
    WANT(!ucp_ep_create(worker, &to, &ep));
}

int main(int argc, char **argv) {
    WANT(argc == 3);
    long size = atol(argv[1]), windows = atol(argv[2]) / WINDOW;
    long buffers = getenv("BUFFERS") ? atol(getenv("BUFFERS")) : 1, rewrites = getenv("REWRITE") != NULL;
    int pair[2], status;
    WANT(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
    int is_sender = fork() == 0;
    close(pair[!is_sender]), alarm(60);
    cpu_set_t cpu;
    CPU_ZERO(&cpu);
    CPU_SET(is_sender, &cpu);
    sched_setaffinity(0, sizeof cpu, &cpu);
    connect_over(pair[is_sender]);

    char *data = memset(aligned_alloc(4096, size * buffers + 4096), 1, size * buffers), ack[4] = {0};
    void *requests[WINDOW];
    double start = 0;
    for (long i = -windows / 10 - 1; i < windows; i++) {
        if (!i) start = now();
        int done = 0;
        for (int k = 0; k < WINDOW; k++) {
            char *buffer = data + k % buffers * size;
            if (is_sender && rewrites) {
                if (k >= buffers) finish(requests[done++]);
                memset(buffer, k, size);
            }
            requests[k] = is_sender ? tx(buffer, size) : rx(buffer, size);
        }
        while (done < WINDOW) finish(requests[done++]);
        finish(is_sender ? rx(ack, sizeof ack) : tx(ack, sizeof ack));
    }
    if (is_sender) _exit(0);
    printf("%.1f\n", windows * WINDOW / (now() - start));
    while (!waitpid(-1, &status, WNOHANG)) ucp_worker_progress(worker);
    return status != 0;
}
