// What libfabric's own suite leaves out, on listeners, event queues and connected endpoints.
#include "common.h"
#include <pthread.h>
#include <signal.h>

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_cq *cq;
static struct fid_cntr *receives;
static struct fid_eq *near, *far;
static struct fid_pep *pep;
// If it is set, the endpoints that answer take their receives from it.
static struct fid_ep *srx;
static struct fi_eq_cm_entry entry;
static char name[128], byte;

static void start(void) {
    info = best(hints_for(FI_EP_MSG, FI_MSG | FI_TAGGED));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = FI_WAIT_FD}, &near, NULL));
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &far, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_UNSPEC}, &cq, NULL));
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){0}, &receives, NULL));
}

static void start_listening(void) {
    start();
    OK(fi_passive_ep(fabric, info, &pep, NULL));
    GIVES(fi_listen(pep), -FI_ENOEQ);
    OK(fi_pep_bind(pep, &far->fid, 0));
    OK(fi_listen(pep));
    OK(fi_getname(&pep->fid, name, &(size_t){sizeof name}));
}

static struct fid_ep *endpoint(struct fi_info *from, struct fid_eq *eq) {
    struct fid_ep *ep;
    OK(fi_endpoint(domain, from, &ep, &byte));
    OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_ep_bind(ep, &receives->fid, FI_RECV));
    OK(fi_ep_bind(ep, &eq->fid, 0));
    return ep;
}

static struct fid_ep *dial(void) {
    struct fid_ep *ep = endpoint(info, near);
    OK(fi_connect(ep, name, NULL, 0));
    return ep;
}

static void expect(struct fid_eq *eq, uint32_t expected, struct fid *about) {
    uint32_t kind;
    GIVES(fi_eq_sread(eq, &kind, &entry, sizeof entry, -1, 0), sizeof entry);
    WANT(kind == expected && entry.fid == about);
}

static struct fid_ep *answer(void) {
    expect(far, FI_CONNREQ, &pep->fid);
    struct fid_ep *ep = endpoint(entry.info, far);
    if (srx) OK(fi_ep_bind(ep, &srx->fid, 0));
    OK(fi_accept(ep, NULL, 0));
    GIVES(fi_reject(pep, entry.info->handle, NULL, 0), -FI_EINVAL);
    fi_freeinfo(entry.info);
    expect(far, FI_CONNECTED, &ep->fid);
    return ep;
}

static void expect_refusal(struct fid_ep *ep, const char *data) {
    char room[16];
    struct fi_eq_err_entry error = {.err_data = room, .err_data_size = sizeof room};
    int fd = fd_of(&near->fid);
    WANT(readable(fd, -1));
    GIVES(fi_eq_read(near, &(uint32_t){0}, &entry, sizeof entry, 0), -FI_EAVAIL);
    WANT(readable(fd, 0));
    GIVES(fi_eq_readerr(near, &error, 0), sizeof error);
    WANT(error.fid == &ep->fid && error.context == &byte && error.err == FI_ECONNREFUSED);
    WANT(error.err_data_size == strlen(data) && !memcmp(room, data, strlen(data)) && !readable(fd, QUIET_MS));
}

static void a_request_can_be_rejected_after_its_endpoint_is_made(void) {
    start_listening();
    struct fid_ep *client = dial();
    GIVES(fi_eq_sread(far, &(uint32_t){0}, &entry, 1, -1, 0), -FI_ETOOSMALL);
    expect(far, FI_CONNREQ, &pep->fid);
    struct fid_ep *server = endpoint(entry.info, far);
    OK(fi_reject(pep, entry.info->handle, "busy", 4));
    fi_freeinfo(entry.info);
    GIVES(fi_accept(server, NULL, 0), -FI_EINVAL);
    expect_refusal(client, "busy");
}

static void private_data_that_is_too_long_is_cut(void) {
    static char data[1000];
    static union { struct fi_eq_cm_entry entry; char room[2000]; } request;
    size_t most;
    start_listening();
    struct fid_ep *client = endpoint(info, near);
    OK(fi_getopt(&client->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &most, &(size_t){sizeof most}));
    OK(fi_connect(client, name, data, sizeof data));
    WANT(most < sizeof data);
    GIVES(fi_eq_sread(far, &(uint32_t){0}, &request, sizeof request, -1, 0), sizeof entry + most);
    OK(fi_reject(pep, request.entry.info->handle, data, sizeof data));
    fi_freeinfo(request.entry.info);
}

static void closing_a_listener_drops_its_unread_requests(void) {
    start_listening();
    struct fid_ep *client = dial();
    WANT(readable(fd_of(&far->fid), -1));
    OK(fi_close(&pep->fid));
    WANT(!readable(fd_of(&far->fid), 0));
    expect_refusal(client, "");
    expect_refusal(dial(), "");
}

static void closing_an_endpoint_drops_its_events_and_no_others(void) {
    start_listening();
    struct fid_ep *first = dial(), *server = answer();
    WANT(readable(fd_of(&near->fid), -1));
    struct fid_ep *second = dial();
    answer();
    OK(fi_close(&first->fid));
    expect(near, FI_CONNECTED, &second->fid);
    WANT(!readable(fd_of(&near->fid), QUIET_MS));
    expect(far, FI_SHUTDOWN, &server->fid);
}

static void each_side_hears_of_a_shutdown_once(void) {
    char peer[128] = {0};
    start_listening();
    struct fid_ep *client = dial(), *server = answer();
    expect(near, FI_CONNECTED, &client->fid);
    OK(fi_getpeer(client, peer, &(size_t){sizeof peer}));
    WANT(!memcmp(peer, name, sizeof name));
    OK(fi_shutdown(client, 0));
    WANT(readable(fd_of(&far->fid), -1));
    OK(fi_shutdown(server, 0) | fi_shutdown(client, 0));
    expect(near, FI_SHUTDOWN, &client->fid), expect(far, FI_SHUTDOWN, &server->fid);
    WANT(!readable(fd_of(&near->fid), QUIET_MS) && !readable(fd_of(&far->fid), 0));
}

static void a_killed_peer_flushes_receives_even_those_posted_later(void) {
    int line[2];
    OK(pipe(line));
    pid_t child = fork();
    if (!child) {
        alarm(WATCHDOG_SECONDS);
        start();
        GIVES(read(line[0], name, sizeof name), sizeof name);
        expect(near, FI_CONNECTED, &dial()->fid);
        GIVES(write(line[1], &byte, 1), 1);
        for (;;) fi_cq_sread(cq, &(struct fi_cq_data_entry){0}, 1, NULL, -1);
    }
    start_listening();
    GIVES(write(line[1], name, sizeof name), sizeof name);
    struct fid_ep *server = answer();
    OK(fi_recv(server, &byte, 1, NULL, 0, &byte));
    fd_of(&cq->fid);
    GIVES(read(line[0], &byte, 1), 1);
    OK(kill(child, SIGKILL));
    expect(far, FI_SHUTDOWN, &server->fid);
    OK(fi_recv(server, &byte, 1, NULL, 0, &byte));
    for (int i = 0; i < 2; i++) {
        struct fi_cq_err_entry error = {0};
        GIVES(fi_cq_readerr(cq, &error, 0), 1);
        WANT(error.op_context == &byte && error.err == FI_ECANCELED);
    }
    GIVES(fi_cntr_readerr(receives), 2);
    GIVES(fi_send(server, &byte, 1, NULL, 0, &byte), -FI_ENOTCONN);
}

static struct fi_cq_data_entry next_entry(void) {
    struct fi_cq_data_entry found;
    GIVES(fi_cq_sread(cq, &found, 1, NULL, -1), 1);
    return found;
}

enum { CLIENTS = 3, LONG = 1 << 20 };

static void share_receives(struct fid_ep **clients, struct fid_ep **servers) {
    start_listening();
    OK(fi_srx_context(domain, NULL, &srx, NULL));
    for (int i = 0; i < CLIENTS; i++) {
        clients[i] = dial(), servers[i] = answer();
        expect(near, FI_CONNECTED, &clients[i]->fid);
    }
}

static void deliver(struct fid_ep *client, char value) {
    struct fi_msg message = {.msg_iov = &(struct iovec){&value, 1}, .iov_count = 1};
    OK(fi_sendmsg(client, &message, FI_DELIVERY_COMPLETE));
    WANT(next_entry().flags & FI_SEND);
}

static void shared_receives_serve_every_connection_in_turn_whichever_comes_first(void) {
    static char sent[LONG] = {[LONG - 1] = 7}, room[LONG];
    struct fid_ep *clients[CLIENTS], *servers[CLIENTS];
    share_receives(clients, servers);
    int fd = fd_of(&cq->fid);
    for (int i = 0; i < 2 * CLIENTS; i++) deliver(clients[i / 2], i % 2 * CLIENTS + i / 2);
    WANT(!readable(fd, 0));
    for (int i = 0; i < 2 * CLIENTS; i++) {
        OK(fi_recv(srx, &byte, 1, NULL, 0, room + i));
        WANT(readable(fd, 0) && next_entry().op_context == room + i && byte == i);
    }
    for (int i = 0; i < CLIENTS; i++) {
        OK(fi_recv(srx, room, LONG, NULL, 0, room));
        OK(fi_send(clients[i], sent, LONG, NULL, 0, sent));
        WANT(next_entry().op_context != next_entry().op_context && room[LONG - 1] == 7);
        room[LONG - 1] = 0;
    }
    GIVES(fi_cntr_read(receives), 3 * CLIENTS);
    GIVES(fi_recv(servers[0], &byte, 1, NULL, 0, NULL), -FI_EINVAL);
    GIVES(fi_close(&srx->fid), -FI_EBUSY);
}

static void shared_receives_match_tags_and_outlive_a_connection(void) {
    char room[3];
    struct fid_ep *clients[CLIENTS], *servers[CLIENTS];
    struct fi_cq_err_entry error = {0};
    share_receives(clients, servers);
    deliver(clients[0], 0);
    for (int tag = 0; tag < 3; tag++) OK(fi_trecv(srx, room + tag, 1, NULL, 0, tag, 0, room + tag));
    OK(fi_close(&servers[0]->fid));
    for (int tag = 2; tag > 0; tag--) {
        OK(fi_tinject(clients[tag], &(char){tag}, 1, 0, tag));
        WANT(next_entry().op_context == room + tag && room[tag] == tag);
    }
    OK(fi_cancel(&srx->fid, room));
    GIVES(fi_cq_readerr(cq, &error, 0), 1);
    WANT(error.op_context == room && error.err == FI_ECANCELED);
    OK(fi_close(&servers[1]->fid) | fi_close(&servers[2]->fid));
    OK(fi_close(&srx->fid));
}

static void a_shared_multi_receive_is_released_once(void) {
    static char room[1000];
    struct fid_ep *clients[CLIENTS], *servers[CLIENTS];
    share_receives(clients, servers);
    OK(fi_setopt(&srx->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){sizeof room - CLIENTS + 1}, sizeof(size_t)));
    for (int i = 0; i < 2 * CLIENTS; i++) deliver(clients[i % CLIENTS], i);
    for (int i = 0; i < 2 * CLIENTS; i++) {
        struct fi_msg buffer = {.msg_iov = &(struct iovec){room, sizeof room}, .iov_count = 1};
        if (i % CLIENTS == 0) OK(fi_recvmsg(srx, &buffer, FI_MULTI_RECV));
        struct fi_cq_data_entry found = next_entry();
        WANT(*(char *)found.buf == i && !(found.flags & FI_MULTI_RECV) == (i % CLIENTS < CLIENTS - 1));
    }
}

static void a_match_completes_only_once_a_receive_is_posted(void) {
    start_listening();
    struct fid_ep *client = dial(), *server = answer();
    expect(near, FI_CONNECTED, &client->fid);
    struct fi_msg message = {.msg_iov = &(struct iovec){"m", 1}, .iov_count = 1, .context = &message};
    OK(fi_sendmsg(client, &message, FI_MATCH_COMPLETE | FI_DELIVERY_COMPLETE));
    deliver(client, 0);
    OK(fi_recv(server, &byte, 1, NULL, 0, &byte));
    WANT(next_entry().op_context == &byte && next_entry().op_context == &message && byte == 'm');
}

static void a_null_buffer_takes_an_empty_message_and_cuts_any_other(void) {
    struct fi_cq_err_entry error = {0};
    start_listening();
    struct fid_ep *client = dial(), *server = answer();
    expect(near, FI_CONNECTED, &client->fid);
    for (size_t len = 0; len < 2; len++) OK(fi_recv(server, NULL, 100, NULL, 0, &byte) | fi_inject(client, "m", len, 0));
    WANT(next_entry().len == 0);
    GIVES(fi_cq_sread(cq, &(struct fi_cq_data_entry){0}, 1, NULL, -1), -FI_EAVAIL);
    GIVES(fi_cq_readerr(cq, &error, 0), 1);
    WANT(error.err == FI_ETRUNC && error.olen == 1);
}

enum { NUMBERED = 5000 };

static void *read_in_order(void *unused) {
    for (uint32_t expected = 0, kind; expected < NUMBERED; expected++) {
        GIVES(fi_eq_sread(near, &kind, &(char){0}, 1, -1, 0), 1);
        GIVES(kind, expected);
    }
    return NULL;
}

// Each shutdown sifts the queue, as a close does.
static void a_sleeper_gets_events_in_order_while_another_thread_shuts_down(void) {
    pthread_t sleeper;
    start_listening();
    struct fid_ep *client = dial();
    answer();
    expect(near, FI_CONNECTED, &client->fid);
    OK(fi_shutdown(client, 0));
    expect(near, FI_SHUTDOWN, &client->fid);
    OK(pthread_create(&sleeper, NULL, read_in_order, NULL));
    for (uint32_t number = 0; number < NUMBERED; number++) {
        GIVES(fi_eq_write(near, number, &byte, 1, 0), 1);
        if (number % 4 == 3) OK(fi_shutdown(client, 0)), usleep(number % 16);
    }
    OK(pthread_join(sleeper, NULL));
}

int main(void) {
    const struct test tests[] = {
        TEST(a_request_can_be_rejected_after_its_endpoint_is_made),
        TEST(private_data_that_is_too_long_is_cut),
        TEST(closing_a_listener_drops_its_unread_requests),
        TEST(closing_an_endpoint_drops_its_events_and_no_others),
        TEST(each_side_hears_of_a_shutdown_once),
        TEST(a_killed_peer_flushes_receives_even_those_posted_later),
        TEST(shared_receives_serve_every_connection_in_turn_whichever_comes_first),
        TEST(shared_receives_match_tags_and_outlive_a_connection),
        TEST(a_shared_multi_receive_is_released_once),
        TEST(a_match_completes_only_once_a_receive_is_posted),
        TEST(a_null_buffer_takes_an_empty_message_and_cuts_any_other),
        TEST(a_sleeper_gets_events_in_order_while_another_thread_shuts_down),
    };
    return run_all(tests, sizeof tests / sizeof *tests);
}
