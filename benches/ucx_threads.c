// What scale/threads.rs does, on UCX: two threads share a thread-safe worker that sends to itself.
// Prints millions of messages a second.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <ucp/api/ucp.h>

#define WANT(cond) do { if (!(cond)) fprintf(stderr, "failed: %s\n", #cond), exit(1); } while (0)
enum { WINDOW = 64, MESSAGES = 2000000 };

static const ucp_request_param_t plain;
static ucp_worker_h worker;
static ucp_ep_h itself;
static atomic_long left = MESSAGES;

static void finish(void *request) {
    if (!request) return;
    WANT(!UCS_PTR_IS_ERR(request));
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    ucp_request_free(request);
}

static void *work(void *unused) {
    long in[WINDOW], out = 0;
    void *requests[2 * WINDOW];
    while (atomic_fetch_sub(&left, WINDOW) >= WINDOW) {
        for (int k = 0; k < WINDOW; k++) {
            requests[2 * k] = ucp_tag_recv_nbx(worker, &in[k], 8, 1, -1, &plain);
            requests[2 * k + 1] = ucp_tag_send_nbx(itself, &out, 8, 1, &plain);
        }
        for (int k = 0; k < 2 * WINDOW; k++) finish(requests[k]);
    }
    return unused;
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

int main(void) {
    ucp_context_h context;
    ucp_address_t *address;
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t how = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_MULTI};
    ucp_worker_attr_t got = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    WANT(!ucp_init(&wanted, NULL, &context) && !ucp_worker_create(context, &how, &worker));
    WANT(!ucp_worker_query(worker, &got) && got.thread_mode == UCS_THREAD_MODE_MULTI);
    WANT(!ucp_worker_get_address(worker, &address, &(size_t){0}));
    WANT(!ucp_ep_create(worker, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address}, &itself));
    pthread_t threads[2];
    double start = now();
    for (int k = 0; k < 2; k++) pthread_create(&threads[k], NULL, work, NULL);
    for (int k = 0; k < 2; k++) pthread_join(threads[k], NULL);
    printf("%f\n", MESSAGES / (now() - start) / 1e6);
}
