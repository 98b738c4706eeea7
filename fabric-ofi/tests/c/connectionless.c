// What libfabric's own suite leaves out, on reliable connectionless endpoints.
#include "common.h"
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/providers/fi_prov.h>

#define ALL_CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SOURCE | FI_DIRECTED_RECV)
enum { LARGE = 1 << 20, CANARY = 0xa5, NAME_ROOM = 128 };

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_mr *mr;
static char in[LARGE], out[LARGE];

struct side { struct fid_ep *ep; struct fid_cq *cq; struct fid_cntr *sends; fi_addr_t at; };
static struct side alice, bob;

static fi_addr_t insert(struct fid *endpoint) {
    char name[NAME_ROOM], *names[] = {name};
    fi_addr_t at;
    OK(fi_getname(endpoint, name, &(size_t){sizeof name}));
    GIVES(fi_av_insert(av, info->addr_format == FI_ADDR_STR ? (void *)names : name, 1, &at, 0, NULL), 1);
    return at;
}

// At `place`, if there is one.
static struct side open_side_at(enum fi_cq_format format, void *place) {
    struct side s;
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.size = 1, .format = format, .wait_obj = FI_WAIT_FD}, &s.cq, NULL));
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_FD}, &s.sends, NULL));
    OK(fi_endpoint(domain, info, &s.ep, NULL));
    if (place) OK(fi_setname(&s.ep->fid, place, NAME_ROOM));
    GIVES(fi_enable(s.ep), -FI_ENOCQ);
    OK(fi_ep_bind(s.ep, &s.cq->fid, FI_TRANSMIT | FI_RECV));
    GIVES(fi_enable(s.ep), -FI_ENOAV);
    GIVES(fi_recv(s.ep, in, 8, NULL, FI_ADDR_UNSPEC, in), -FI_EOPBADSTATE);
    OK(fi_ep_bind(s.ep, &av->fid, 0));
    OK(fi_ep_bind(s.ep, &s.sends->fid, FI_SEND));
    OK(fi_enable(s.ep));
    s.at = insert(&s.ep->fid);
    return s;
}

static struct side open_side(enum fi_cq_format format) { return open_side_at(format, NULL); }

static void start_with(struct fi_info *hints) {
    info = best(hints);
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    alice = open_side(FI_CQ_FORMAT_TAGGED), bob = open_side(FI_CQ_FORMAT_TAGGED);
    for (size_t i = 0; i < LARGE; i++) out[i] = i * 7 + 1;
}

static void start(void) { start_with(hints_for(FI_EP_RDM, ALL_CAPS)); }

static struct fi_cq_tagged_entry next(struct side s) {
    struct fi_cq_tagged_entry entry;
    GIVES(fi_cq_sread(s.cq, &entry, 1, NULL, -1), 1);
    return entry;
}

static struct fi_cq_err_entry next_error(struct side s) {
    struct { struct fi_cq_err_entry entry; long canary; } got = {.canary = CANARY};
    GIVES(fi_cq_sread(s.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), -FI_EAVAIL);
    GIVES(fi_cq_readerr(s.cq, &got.entry, 0), 1);
    WANT(got.canary == CANARY);
    return got.entry;
}

static void each_format_fills_only_its_own_size(void) {
    const size_t sizes[] = {[FI_CQ_FORMAT_CONTEXT] = 8, 24, 40, 48};
    start();
    for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
        struct side reader = open_side(format);
        struct fi_cq_tagged_entry expected = {in, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 8, NULL, 5, 7};
        unsigned char entries[128];
        fi_addr_t sources[2];
        memset(entries, CANARY, sizeof entries);
        for (int i = 0; i < 2; i++) OK(fi_tinjectdata(alice.ep, out, 8, 5, reader.at, 7));
        for (int i = 0; i < 2; i++) OK(fi_trecv(reader.ep, in, 8, NULL, alice.at, 7, 0, in));
        for (long got = 0, n; got < 2; got += n)
            WANT((n = fi_cq_sreadfrom(reader.cq, entries + got * sizes[format], 2, sources + got, NULL, -1)) > 0);
        for (int i = 0; i < 2; i++) WANT(!memcmp(entries + i * sizes[format], &expected, sizes[format]));
        WANT(entries[2 * sizes[format]] == CANARY && sources[0] == alice.at && sources[1] == alice.at);
    }
}

static void the_fd_is_readable_until_an_error_is_read(void) {
    struct fi_cq_tagged_entry entries[4];
    start();
    int fd = fd_of(&bob.cq->fid);
    OK(fi_trywait(fabric, &(struct fid *){&bob.cq->fid}, 1));
    for (int i = 0; i < 3; i++) OK(fi_recv(bob.ep, in, i == 1 ? 3 : 8, NULL, FI_ADDR_UNSPEC, in + i));
    for (int i = 0; i < 3; i++) OK(fi_inject(alice.ep, out, 8, bob.at));
    WANT(readable(fd, -1));
    GIVES(fi_trywait(fabric, &(struct fid *){&bob.cq->fid}, 1), -FI_EAGAIN);
    GIVES(fi_cq_readerr(bob.cq, &(struct fi_cq_err_entry){0}, 0), -FI_EAGAIN);
    GIVES(fi_cq_read(bob.cq, entries, 4), 1);
    WANT(readable(fd, -1));
    GIVES(fi_cq_read(bob.cq, entries, 4), -FI_EAVAIL);
    WANT(readable(fd, 0));
    struct fi_cq_err_entry error = next_error(bob);
    WANT(error.op_context == in + 1 && error.err == FI_ETRUNC && error.len == 3 && error.olen == 5);
    WANT(strstr(fi_cq_strerror(bob.cq, error.prov_errno, error.err_data, NULL, 0), "8 bytes"));
    WANT(next(bob).op_context == in + 2 && !readable(fd, QUIET_MS));
}

static void a_queue_holds_more_than_its_size(void) {
    start();
    for (int i = 0; i < 5000; i++) OK(fi_send(alice.ep, out, 8, NULL, bob.at, out + i));
    OK(fi_cntr_wait(alice.sends, 5000, -1));
    for (int i = 0; i < 5000; i++) WANT(next(alice).op_context == out + i);
}

static void closing_discards_what_is_outstanding(void) {
    start();
    int fd = fd_of(&alice.cq->fid);
    OK(fi_recv(alice.ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
    OK(fi_tsend(alice.ep, out, LARGE, NULL, bob.at, 1, out));
    OK(fi_inject(alice.ep, out, 8, bob.at));
    struct fid *fids[] = {&alice.cq->fid, &alice.sends->fid, &av->fid, &domain->fid, &fabric->fid};
    for (int i = 0; i < 5; i++) GIVES(fi_close(fids[i]), -FI_EBUSY);
    OK(fi_close(&alice.ep->fid));
    WANT(!readable(fd, QUIET_MS) && fi_cntr_readerr(alice.sends) == 0);
    OK(fi_recv(bob.ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
    WANT(next(bob).len == 8);
    OK(fi_close(&bob.ep->fid) | fi_close(&bob.cq->fid) | fi_close(&bob.sends->fid));
    for (int i = 0; i < 5; i++) OK(fi_close(fids[i]));
}

static void a_failure_has_an_entry_with_its_posts_context(void) {
    start();
    OK(fi_close(&bob.ep->fid));
    OK(fi_send(alice.ep, out, 8, NULL, bob.at, out));
    GIVES(fi_cntr_wait(alice.sends, 1, -1), -FI_EAVAIL);
    struct fi_cq_err_entry error = next_error(alice);
    WANT(error.op_context == out && error.err == FI_EHOSTUNREACH && error.flags == (FI_SEND | FI_MSG));
    OK(fi_trecv(alice.ep, in, 8, NULL, FI_ADDR_UNSPEC, 1, 0, in));
    OK(fi_cancel(&alice.ep->fid, in));
    error = next_error(alice);
    WANT(error.op_context == in && error.err == FI_ECANCELED && fi_cntr_readerr(alice.sends) == 1);
}

static void a_failed_inject_has_an_entry_with_no_context(void) {
    const uint64_t kinds[] = {FI_SEND | FI_MSG, FI_SEND | FI_TAGGED, FI_RMA | FI_WRITE, FI_ATOMIC | FI_WRITE};
    start();
    OK(fi_close(&bob.ep->fid));
    for (int i = 0; i < 4; i++) {
        OK(i == 0   ? fi_inject(alice.ep, out, 8, bob.at)
           : i == 1 ? fi_tinject(alice.ep, out, 8, bob.at, 7)
           : i == 2 ? fi_inject_write(alice.ep, out, 8, bob.at, 0, 1)
                    : fi_inject_atomic(alice.ep, out, 1, bob.at, 0, 1, FI_UINT64, FI_SUM));
        struct fi_cq_err_entry error = next_error(alice);
        WANT(!error.op_context && error.err == FI_EHOSTUNREACH && error.flags == kinds[i]);
    }
    WANT(fi_cntr_readerr(alice.sends) == 2 && !readable(fd_of(&alice.cq->fid), QUIET_MS));
}

// A listener turns a connectionless caller away. On shm, the send has completed by then.
static void a_loss_after_completion_has_an_entry_with_no_context(void) {
    struct fi_cq_tagged_entry entry;
    struct fid_pep *listener;
    struct fid_eq *eq;
    start();
    struct fi_info *connected = best(hints_for(FI_EP_MSG, FI_MSG));
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &eq, NULL));
    OK(fi_passive_ep(fabric, connected, &listener, NULL));
    OK(fi_pep_bind(listener, &eq->fid, 0));
    OK(fi_listen(listener));
    OK(fi_send(alice.ep, out, 8, NULL, insert(&listener->fid), out));
    fd_of(&eq->fid);
    int has_completed = fi_cq_sread(alice.cq, &entry, 1, NULL, -1) == 1;
    struct fi_cq_err_entry error = next_error(alice);
    WANT(error.op_context == (has_completed ? NULL : out) && error.err == FI_EHOSTUNREACH && error.flags & FI_SEND);
    fi_freeinfo(connected);
}

// An endpoint in the same domain, with an address vector of its own that holds only itself.
static struct side open_stranger(void) {
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    return open_side(FI_CQ_FORMAT_TAGGED);
}

static void a_removed_senders_messages_arrive(void) {
    start();
    struct fid_av *bobs_av = av;
    struct side carol = open_stranger();
    fi_addr_t to_bob = insert(&bob.ep->fid);
    av = bobs_av;
    // Removed at once, and then with both messages waiting unmatched.
    for (int pause_ms = 0; pause_ms <= QUIET_MS; pause_ms += QUIET_MS) {
        fi_addr_t from_carol = insert(&carol.ep->fid);
        OK(fi_inject(carol.ep, out, 8, to_bob));
        OK(fi_send(carol.ep, out, LARGE, NULL, to_bob, out));
        if (pause_ms) GIVES(fi_cq_sread(bob.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, pause_ms), -FI_EAGAIN);
        OK(fi_av_remove(av, &from_carol, 1, 0));
        for (int i = 0; i < 2; i++) {
            memset(in, 0, LARGE);
            OK(fi_recv(bob.ep, in, LARGE, NULL, FI_ADDR_UNSPEC, in));
            size_t len = next(bob).len;
            WANT(len == (i ? LARGE : 8) && !memcmp(in, out, len));
        }
        WANT(next(carol).op_context == out);
    }
}

static void a_receive_waits_for_a_peer_that_has_yet_to_start(void) {
    char place[NAME_ROOM] = {0};
    start();
    OK(fi_getname(&bob.ep->fid, place, &(size_t){sizeof place}));
    OK(fi_close(&bob.ep->fid));
    OK(fi_trecv(alice.ep, in, 8, NULL, bob.at, 1, 0, in));
    WANT(!readable(fd_of(&alice.cq->fid), 4 * QUIET_MS));
    bob = open_side_at(FI_CQ_FORMAT_TAGGED, place);
    OK(fi_tinject(bob.ep, out, 8, alice.at, 1));
    WANT(next(alice).op_context == in && !memcmp(in, out, 8));
}

static void *receive_late(void *unused) {
    usleep(1200 * 1000);
    OK(fi_recv(bob.ep, in, LARGE, NULL, FI_ADDR_UNSPEC, in));
    return (void *)next(bob).len;
}

// The receiver is later than the second that a send with a completion would get.
static void closing_waits_for_a_send_that_has_no_completion(void) {
    struct fid_ep *selective;
    pthread_t receiver;
    void *len;
    start();
    OK(fi_endpoint(domain, info, &selective, NULL));
    OK(fi_ep_bind(selective, &alice.cq->fid, FI_TRANSMIT | FI_SELECTIVE_COMPLETION));
    OK(fi_ep_bind(selective, &av->fid, 0) | fi_enable(selective));
    OK(fi_sendmsg(selective, &(struct fi_msg){&(struct iovec){out, LARGE}, NULL, 1, bob.at}, 0));
    OK(pthread_create(&receiver, NULL, receive_late, NULL));
    OK(fi_close(&selective->fid));
    OK(pthread_join(receiver, &len));
    WANT((size_t)len == LARGE && !memcmp(in, out, LARGE));
}

static void sends_are_not_limited_in_bytes(void) {
    start();
    for (int i = 0; i < 200; i++) OK(fi_send(alice.ep, out, LARGE, NULL, bob.at, out));
}

static void *sleep_on_bob(void *unused) {
    return (void *)fi_cq_sread(bob.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1);
}

static void a_signal_ends_a_blocking_read_whoever_else_reads(void) {
    start();
    for (int i = 0; i < 200; i++) {
        pthread_t sleeper;
        void *result;
        OK(pthread_create(&sleeper, NULL, sleep_on_bob, NULL));
        usleep(i);
        OK(fi_cq_signal(bob.cq));
        GIVES(fi_cq_read(bob.cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
        OK(pthread_join(sleeper, &result));
        GIVES(result, -FI_EAGAIN);
    }
}

static void a_counters_fd_shows_what_is_unread(void) {
    start();
    int fd = fd_of(&alice.sends->fid);
    for (uint64_t sent = 1; sent < 3; sent++) {
        WANT(!readable(fd, QUIET_MS));
        OK(fi_inject(alice.ep, out, 8, bob.at));
        WANT(readable(fd, -1) && fi_cntr_read(alice.sends) == sent);
    }
    GIVES(fi_cntr_wait(alice.sends, 3, 1), -FI_ETIMEDOUT);
    OK(fi_cntr_adderr(alice.sends, 2));
    WANT(readable(fd, 0) && fi_cntr_readerr(alice.sends) == 2 && !readable(fd, 0));
}

static void vectors_and_multi_receives_place_their_bytes(void) {
    start();
    struct iovec parts[] = {{out, 3}, {NULL, 0}, {out + 3, 5}}, whole = {in, 20};
    OK(fi_setopt(&bob.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){8}, sizeof(size_t)));
    OK(fi_recvmsg(bob.ep, &(struct fi_msg){&whole, NULL, 1, FI_ADDR_UNSPEC, in}, FI_MULTI_RECV));
    OK(fi_sendv(alice.ep, parts, NULL, 3, bob.at, out));
    OK(fi_sendmsg(alice.ep, &(struct fi_msg){parts, NULL, 3, bob.at, out}, FI_INJECT));
    for (int i = 0; i < 2; i++) {
        struct fi_cq_tagged_entry entry = next(bob);
        WANT(entry.buf == in + 8 * i && !memcmp(entry.buf, out, 8) && !(entry.flags & FI_MULTI_RECV) == !i);
        WANT(next(alice).op_context == out);
    }
}

static void an_index_lasts_until_it_is_removed_and_is_then_reused(void) {
    char name[128];
    fi_addr_t again;
    start();
    OK(fi_av_lookup(av, bob.at, name, &(size_t){sizeof name}));
    GIVES(fi_av_insert(av, name, 1, &again, 0, NULL), 1);
    WANT(again == bob.at);
    OK(fi_av_remove(av, &again, 1, 0));
    OK(fi_av_lookup(av, bob.at, name, &(size_t){sizeof name}));
    OK(fi_av_remove(av, &again, 1, 0));
    GIVES(fi_inject(alice.ep, out, 8, bob.at), -FI_EINVAL);
    GIVES(fi_av_insert(av, name, 1, &again, 0, NULL), 1);
    OK(fi_inject(alice.ep, out, 8, bob.at));
    OK(fi_recv(bob.ep, in, 8, NULL, alice.at, in));
    WANT(next(bob).len == 8);
}

static void addresses_can_be_text(void) {
    char text[128];
    struct fi_info *hints = hints_for(FI_EP_RDM, ALL_CAPS);
    hints->addr_format = FI_ADDR_STR;
    start_with(hints);
    OK(fi_getname(&bob.ep->fid, text, &(size_t){sizeof text}));
    WANT(strstr(text, "://"));
    GIVES(fi_av_insertsvc(av, text, NULL, &bob.at, 0, NULL), 1);
    OK(fi_inject(alice.ep, out, 8, bob.at));
    OK(fi_recv(bob.ep, in, 8, NULL, alice.at, in));
    WANT(next(bob).len == 8);
}

static void reach(int mode) {
    struct fi_info *hints = hints_for(FI_EP_RDM, ALL_CAPS);
    hints->domain_attr->mr_mode = mode;
    start_with(hints);
    char *window = in + 24;
    OK(fi_mr_reg(domain, window, 100000, FI_REMOTE_WRITE, 0, 9, 0, &mr, NULL));
    uint64_t base = info->domain_attr->mr_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) ? (uintptr_t)window : 0;
    uint64_t key = fi_mr_key(mr);
    int has_device_key = mode && !strncmp(info->domain_attr->name, "verbs:", 6);
    WANT(has_device_key ? key >> 32 != 0 : key == 9);
    OK(fi_write(alice.ep, out, 99999, NULL, bob.at, base + 1, key, out));
    WANT(next(alice).flags == (FI_RMA | FI_WRITE) && !memcmp(window + 1, out, 99999));
    const uint64_t outside[] = {base - 1, base + 99999};
    for (int i = 0; i < 2; i++) OK(fi_write(alice.ep, out, 2, NULL, bob.at, outside[i], key, out));
    OK(fi_read(alice.ep, out, 2, NULL, bob.at, base, key, out));
    for (int i = 0; i < 3; i++) GIVES(next_error(alice).err, FI_EACCES);
    WANT(!window[-1] && !window[0] && !window[100000]);
    if (!mode) GIVES(fi_mr_reg(domain, out, 8, FI_REMOTE_READ, 0, 9, 0, &(struct fid_mr *){0}, NULL), -FI_ENOKEY);
    OK(fi_close(&mr->fid));
    OK(fi_write(alice.ep, out, 2, NULL, bob.at, base, key, out));
    GIVES(next_error(alice).err, FI_ENOKEY);
}

static void regions_are_guarded_by_offset(void) { reach(0); }
static void regions_are_guarded_by_address(void) { reach(FI_MR_BASIC); }

static void atomics_gather_and_scatter(void) {
    uint32_t cells[] = {1, 2}, operands[] = {7, 8}, compare[] = {1, 0}, old[2];
    struct fi_ioc from[] = {{operands, 1}, {operands + 1, 1}}, to[] = {{old + 1, 1}, {old, 1}};
    start();
    OK(fi_mr_reg(domain, cells, sizeof cells, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
    OK(fi_compare_atomicv(alice.ep, from, NULL, 2, &(struct fi_ioc){compare, 2}, NULL, 1, to, NULL, 2, bob.at, 0, 1,
                          FI_UINT32, FI_CSWAP, old));
    WANT(next(alice).flags == (FI_ATOMIC | FI_READ) && old[0] == 2 && old[1] == 1);
    OK(fi_inject_atomic(alice.ep, operands, 2, bob.at, 0, 1, FI_UINT32, FI_SUM));
    OK(fi_fetch_atomic(alice.ep, NULL, 2, NULL, old, NULL, bob.at, 0, 1, FI_UINT32, FI_ATOMIC_READ, old));
    WANT(next(alice).op_context == old && old[0] == 14 && old[1] == 10);
}

static void what_is_wrong_or_unsupported_is_refused(void) {
    struct iovec many[64] = {{0}};
    size_t count, room = 1;
    int fd;
    start();
    GIVES(fi_send(alice.ep, NULL, 8, NULL, bob.at, out), -FI_EINVAL);
    GIVES(fi_send(alice.ep, out, 8, NULL, 99, out), -FI_EINVAL);
    GIVES(fi_send(alice.ep, out, 8, NULL, FI_ADDR_UNSPEC, out), -FI_EINVAL);
    GIVES(fi_sendv(alice.ep, many, NULL, 64, bob.at, out), -FI_EINVAL);
    GIVES(fi_sendmsg(alice.ep, NULL, 0), -FI_EINVAL);
    GIVES(fi_sendmsg(alice.ep, &(struct fi_msg){.addr = bob.at}, FI_TRIGGER), -FI_EBADFLAGS);
    GIVES(fi_inject(alice.ep, out, info->tx_attr->inject_size + 1, bob.at), -FI_EMSGSIZE);
    GIVES(fi_trecvmsg(bob.ep, &(struct fi_msg_tagged){.context = in}, FI_CLAIM), -FI_EINVAL);
    GIVES(fi_atomic(alice.ep, out, SIZE_MAX, NULL, bob.at, 0, 1, FI_UINT64, FI_SUM, out), -FI_EINVAL);
    struct fi_msg_atomic two_into_one = {&(struct fi_ioc){out, 2}, NULL, 1, bob.at, &(struct fi_rma_ioc){0, 1, 1}, 1,
                                         FI_UINT64, FI_SUM, out};
    GIVES(fi_atomicmsg(alice.ep, &two_into_one, 0), -FI_EINVAL);
    GIVES(fi_atomicvalid(alice.ep, FI_LONG_DOUBLE, FI_SUM, &count), -FI_EOPNOTSUPP);
    GIVES(fi_atomicvalid(alice.ep, FI_FLOAT, FI_BOR, &count), -FI_EOPNOTSUPP);
    GIVES(fi_getname(&alice.ep->fid, in, &room), -FI_ETOOSMALL);
    WANT(room > 1 && !in[1]);
    GIVES(fi_ep_bind(alice.ep, &av->fid, 0), -FI_EOPBADSTATE);
    GIVES(fi_control(&av->fid, FI_GETWAIT, &fd), -FI_EINVAL);
    GIVES(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_SET}, &bob.cq, NULL), -FI_ENOSYS);
    GIVES(fi_av_open(domain, &(struct fi_av_attr){.name = "shared"}, &av, NULL), -FI_ENOSYS);
    GIVES(fi_scalable_ep(domain, info, &bob.ep, NULL), -FI_ENOSYS);
    GIVES(fi_srx_context(domain, info->rx_attr, &bob.ep, NULL), -FI_ENOSYS);
    WANT(!readable(fd_of(&alice.cq->fid), QUIET_MS));
}

// To LeakSanitizer, what a parent's other threads hold would look lost in its child.
static int lost_threads;
int __lsan_is_turned_off(void) { return lost_threads; }

static void a_forked_child_is_refused_and_harms_nothing(void) {
    start();
    fd_of(&bob.cq->fid);
    OK(fi_recv(bob.ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
    pid_t child = fork();
    if (!child) {
        lost_threads = 1;
        GIVES(fi_inject(alice.ep, out, 8, bob.at), -FI_EOPBADSTATE);
        OK(fi_close(&bob.ep->fid));
        exit(0);
    }
    reap(child);
    OK(fi_inject(alice.ep, out, 8, bob.at));
    WANT(next(bob).len == 8);
}

static int threads(void) {
    struct dirent **names;
    int count = scandir("/proc/self/task", &names, NULL, NULL);
    for (int i = 0; i < count; i++) free(names[i]);
    free(names);
    return count - 2;
}

static void no_thread_starts_unasked_or_outlives_the_library(void) {
    Dl_info library;
    start();
    GIVES(threads(), 1);
    fd_of(&bob.cq->fid);
    GIVES(threads(), 2);
    WANT(dladdr(fabric->fid.ops->close, &library));
    struct fi_provider *(*entry)(void) = dlsym(dlopen(library.dli_fname, RTLD_NOW), "fi_prov_ini");
    entry()->cleanup();
    // The kernel lists a thread for a moment after it has been joined.
    while (threads() > 1) usleep(1000);
}

int main(void) {
    const struct test tests[] = {
        TEST(each_format_fills_only_its_own_size),
        TEST(the_fd_is_readable_until_an_error_is_read),
        TEST(a_queue_holds_more_than_its_size),
        TEST(closing_discards_what_is_outstanding),
        TEST(a_failure_has_an_entry_with_its_posts_context),
        TEST(a_failed_inject_has_an_entry_with_no_context),
        TEST(a_loss_after_completion_has_an_entry_with_no_context),
        TEST(a_removed_senders_messages_arrive),
        TEST(a_receive_waits_for_a_peer_that_has_yet_to_start),
        TEST(closing_waits_for_a_send_that_has_no_completion),
        TEST(sends_are_not_limited_in_bytes),
        TEST(a_signal_ends_a_blocking_read_whoever_else_reads),
        TEST(a_counters_fd_shows_what_is_unread),
        TEST(vectors_and_multi_receives_place_their_bytes),
        TEST(an_index_lasts_until_it_is_removed_and_is_then_reused),
        TEST(addresses_can_be_text),
        TEST(regions_are_guarded_by_offset),
        TEST(regions_are_guarded_by_address),
        TEST(atomics_gather_and_scatter),
        TEST(what_is_wrong_or_unsupported_is_refused),
        TEST(a_forked_child_is_refused_and_harms_nothing),
        TEST(no_thread_starts_unasked_or_outlives_the_library),
    };
    return run_all(tests, sizeof tests / sizeof *tests);
}
