// A server with connected endpoints and a CQ each, in plain epoll with no fi_trywait, and its
// clients. It fails on one empty wake-up. Usage: epoll_server CLIENTS ROUNDS
#include "common.h"
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>

enum { LONGEST = 200000 };
static const size_t lengths[] = {8, 1, 5000, 64, LONGEST};

struct window { uint64_t address, key; };

struct connection {
    struct fid_domain *domain;
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_mr *mr;
    int fd;
    char inbox[LONGEST], window[LONGEST];
};

static struct fid_fabric *fabric;
static struct fid_eq *eq;
static struct { struct fi_eq_cm_entry entry; struct window window; } event;
static long wake_ups, empty_wake_ups, requests;

static struct fi_info *open_fabric(void) {
    struct fi_info *hints = hints_for(FI_EP_MSG, FI_MSG | FI_RMA);
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    struct fi_info *info = best(hints);
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &eq, NULL));
    return info;
}

static struct connection *open_connection(struct fi_info *info) {
    struct connection *c = calloc(1, sizeof *c);
    struct fi_cq_attr attr = {.size = 4, .format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_FD};
    OK(fi_domain(fabric, info, &c->domain, NULL));
    OK(fi_cq_open(c->domain, &attr, &c->cq, NULL));
    OK(fi_mr_reg(c->domain, c->window, LONGEST, FI_REMOTE_WRITE, 0, 1, 0, &c->mr, NULL));
    OK(fi_endpoint(c->domain, info, &c->ep, c));
    OK(fi_ep_bind(c->ep, &eq->fid, 0));
    OK(fi_ep_bind(c->ep, &c->cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(c->ep));
    OK(fi_recv(c->ep, c->inbox, LONGEST, NULL, 0, c));
    return c;
}

static void close_connection(struct connection *c) {
    struct fid *fids[] = {&c->ep->fid, &c->mr->fid, &c->cq->fid, &c->domain->fid};
    for (int i = 0; i < 4; i++) OK(fi_close(fids[i]));
    free(c);
}

// Each round sends or writes some bytes, and the server answers with the last of them.
static void client(const void *server, int rounds) {
    static char out[LONGEST];
    uint32_t kind;
    struct fi_info *info = open_fabric();
    struct connection *c = open_connection(info);
    fi_freeinfo(info);
    OK(fi_connect(c->ep, server, NULL, 0));
    GIVES(fi_eq_sread(eq, &kind, &event, sizeof event, -1, 0), sizeof event);
    WANT(kind == FI_CONNECTED);
    for (int round = 0; round < rounds; round++) {
        size_t len = lengths[round % 5];
        memset(out, round + 1, len);
        if (round % 2) OK(fi_writedata(c->ep, out, len, NULL, len, 0, event.window.address, event.window.key, out));
        else OK(fi_senddata(c->ep, out, len, NULL, len, 0, out));
        for (int i = 0; i < 2; i++) GIVES(fi_cq_sread(c->cq, &(struct fi_cq_data_entry){0}, 1, NULL, -1), 1);
        WANT(c->inbox[0] == out[0]);
        OK(fi_recv(c->ep, c->inbox, LONGEST, NULL, 0, c));
    }
    OK(fi_shutdown(c->ep, 0));
    close_connection(c);
}

static void serve_queue(struct connection *c) {
    struct fi_cq_data_entry entry;
    struct fi_cq_err_entry error = {0};
    long got = fi_cq_read(c->cq, &entry, 1);
    if (got == -FI_EAGAIN) {
        empty_wake_ups++;
    } else if (got == -FI_EAVAIL) {
        GIVES(fi_cq_readerr(c->cq, &error, 0), 1);
        WANT(error.op_context == c && error.err == FI_ECANCELED);
    } else {
        WANT(got == 1 && entry.flags & FI_REMOTE_CQ_DATA && entry.len == entry.data);
        int is_message = entry.flags & FI_RECV;
        WANT(entry.op_context == (is_message ? c : NULL));
        OK(fi_inject(c->ep, (is_message ? c->inbox : c->window) + entry.len - 1, 1, 0));
        if (is_message) OK(fi_recv(c->ep, c->inbox, LONGEST, NULL, 0, c));
        requests++;
    }
}

// Returns whether a connection ended.
static int serve_events(int poller) {
    uint32_t kind;
    long got = fi_eq_read(eq, &kind, &event, sizeof event, 0);
    if (got == -FI_EAGAIN) return empty_wake_ups++, 0;
    GIVES(got, sizeof event.entry);
    struct connection *c = event.entry.fid->context;
    if (kind == FI_CONNREQ) {
        c = open_connection(event.entry.info);
        int is_virtual = event.entry.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
        struct window window = {is_virtual ? (uintptr_t)c->window : 0, fi_mr_key(c->mr)};
        OK(fi_accept(c->ep, &window, sizeof window));
        fi_freeinfo(event.entry.info);
    } else if (kind == FI_CONNECTED) {
        c->fd = fd_of(&c->cq->fid);
        OK(epoll_ctl(poller, EPOLL_CTL_ADD, c->fd, &(struct epoll_event){EPOLLIN, {.ptr = c}}));
    } else {
        WANT(kind == FI_SHUTDOWN);
        OK(epoll_ctl(poller, EPOLL_CTL_DEL, c->fd, NULL));
        close_connection(c);
    }
    return kind == FI_SHUTDOWN;
}

int main(int argc, char **argv) {
    WANT(argc == 3);
    int clients = atoi(argv[1]), rounds = atoi(argv[2]), line[2];
    char name[128] = {0};
    OK(pipe(line));
    for (int i = 0; i < clients; i++) {
        if (fork()) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        GIVES(read(line[0], name, sizeof name), sizeof name);
        return client(name, rounds), 0;
    }
    alarm(WATCHDOG_SECONDS);
    struct fid_pep *pep;
    struct fi_info *info = open_fabric();
    OK(fi_passive_ep(fabric, info, &pep, NULL));
    OK(fi_pep_bind(pep, &eq->fid, 0));
    OK(fi_listen(pep));
    OK(fi_getname(&pep->fid, name, &(size_t){sizeof name}));
    for (int i = 0; i < clients; i++) GIVES(write(line[1], name, sizeof name), sizeof name);

    int poller = epoll_create1(0);
    OK(epoll_ctl(poller, EPOLL_CTL_ADD, fd_of(&eq->fid), &(struct epoll_event){.events = EPOLLIN}));
    for (int ended = 0; ended < clients; wake_ups++) {
        struct epoll_event ready;
        GIVES(epoll_wait(poller, &ready, 1, -1), 1);
        if (ready.data.ptr) serve_queue(ready.data.ptr);
        else ended += serve_events(poller);
    }
    for (int i = 0, status; i < clients; i++) WANT(wait(&status) > 0 && status == 0);
    WANT(!readable(poller, QUIET_MS));
    printf("%s: %ld requests, %ld wake-ups, %ld empty\n", info->domain_attr->name, requests, wake_ups, empty_wake_ups);
    fi_freeinfo(info);
    return empty_wake_ups || requests != (long)clients * rounds;
}
