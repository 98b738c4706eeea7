// Preloaded by benches/verbs. It stands before the driver's fast path, and calls an empty function
// for each thing that it sees, so that callgrind's call counts hold them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <string.h>

#define EVENT(name) __attribute__((noipa)) static void saw_##name(void) {}
EVENT(send_doorbell) EVENT(send) EVENT(signalled)
EVENT(receive_doorbell) EVENT(receive) EVENT(empty_poll)

static struct ibv_context_ops driver;
static struct ibv_context *(*open_device)(struct ibv_device *);

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    saw_send_doorbell();
    for (struct ibv_send_wr *request = first; request; request = request->next) {
        saw_send();
        if (request->send_flags & IBV_SEND_SIGNALED) saw_signalled();
    }
    return driver.post_send(pair, first, bad);
}

static struct ibv_recv_wr *noted(struct ibv_recv_wr *first) {
    saw_receive_doorbell();
    for (struct ibv_recv_wr *request = first; request; request = request->next) saw_receive();
    return first;
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) {
    return driver.post_recv(pair, noted(first), bad);
}

static int poll_cq(struct ibv_cq *queue, int room, struct ibv_wc *out) {
    int count = driver.poll_cq(queue, room, out);
    if (count == 0) saw_empty_poll();
    return count;
}

static struct ibv_context *open_spied(struct ibv_device *device) {
    struct ibv_context *context = open_device(device);
    if (!context) return NULL;
    driver = context->ops;
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.poll_cq = poll_cq;
    return context;
}

// The provider looks its functions up by handle, which preloading alone does not reach.
void *dlsym(void *library, const char *name) {
    void *(*next)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    if (strcmp(name, "ibv_open_device")) return next(library, name);
    open_device = next(library, name);
    return open_spied;
}
