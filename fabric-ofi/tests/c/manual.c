// What libfabric's manual pages promise, and programs have come to rely on.
#include "common.h"
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>

enum { NAME_ROOM = 128, READERS = 3 };

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_eq *eq;

struct side { struct fid_ep *ep; struct fid_cq *cq; struct fid_av *av; char name[NAME_ROOM]; };

static void start(struct fi_info *hints) {
    info = best(hints);
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &eq, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
}

// It has yet to be enabled.
static struct side prepare(void) {
    struct side s = {0};
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_UNSPEC}, &s.cq, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &s.av, NULL));
    OK(fi_endpoint(domain, info, &s.ep, NULL));
    OK(fi_ep_bind(s.ep, &s.cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_ep_bind(s.ep, &s.av->fid, 0));
    OK(fi_ep_bind(s.ep, &eq->fid, 0));
    return s;
}

static void name_of(struct fid *fid, char *name) { OK(fi_getname(fid, name, &(size_t){NAME_ROOM})); }

static struct side open_side(void) {
    struct side s = prepare();
    OK(fi_enable(s.ep));
    name_of(&s.ep->fid, s.name);
    return s;
}

static fi_addr_t insert(struct side s, const char *name, fi_addr_t at, uint64_t flags) {
    GIVES(fi_av_insert(s.av, name, 1, &at, flags, NULL), 1);
    return at;
}

static void done(struct side s) { GIVES(fi_cq_sread(s.cq, &(struct fi_cq_entry){0}, 1, NULL, -1), 1); }

// Returns the outcome of the read, and the source that it gave.
static long pass(struct side from, fi_addr_t at, struct side to, fi_addr_t *source) {
    static char byte;
    OK(fi_recv(to.ep, &byte, 1, NULL, FI_ADDR_UNSPEC, &byte));
    OK(fi_inject(from.ep, "x", 1, at));
    return fi_cq_sreadfrom(to.cq, &(struct fi_cq_entry){0}, 1, source, NULL, -1);
}

static int has_sockets(void) { return info->addr_format == FI_SOCKADDR_IN; }

static void do_nothing(int signal) {}

static void *read_for_ever(void *cq) {
    char room[64];
    GIVES(cq ? fi_cq_sread(cq, room, 1, NULL, -1) : fi_eq_sread(eq, &(uint32_t){0}, room, sizeof room, -1, 0), -FI_EAGAIN);
    return NULL;
}

// Only one of a domain's readers sleeps on the transport, so each is signalled.
static void a_signal_handler_ends_any_readers_wait(void) {
    pthread_t readers[READERS];
    start(hints_for(FI_EP_MSG, FI_MSG));
    struct fid_cq *cq = prepare().cq;
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_RESTART}, NULL));
    for (int i = 0; i < READERS; i++) OK(pthread_create(&readers[i], NULL, read_for_ever, i ? cq : NULL));
    for (int i = READERS - 1; i >= 0; i--)
        while (pthread_tryjoin_np(readers[i], NULL)) pthread_kill(readers[i], SIGUSR1), usleep(1000);
}

static void an_endpoint_has_its_name_before_it_is_enabled(void) {
    fi_addr_t source;
    start(hints_for(FI_EP_RDM, FI_MSG));
    struct side sender = open_side();
    for (int is_set = 0; is_set <= has_sockets(); is_set++) {
        char early[NAME_ROOM] = {0};
        struct side s = prepare();
        if (is_set) OK(fi_setname(&s.ep->fid, info->src_addr, info->src_addrlen));
        name_of(&s.ep->fid, early);
        WANT(!has_sockets() || ((struct sockaddr_in *)early)->sin_port);
        GIVES(fi_setname(&prepare().ep->fid, early, NAME_ROOM), -FI_EADDRINUSE);
        OK(fi_enable(s.ep));
        name_of(&s.ep->fid, s.name);
        WANT(!memcmp(early, s.name, NAME_ROOM));
        GIVES(pass(sender, insert(sender, early, 0, 0), s, &source), 1);
    }
}

static int is_bound(struct sockaddr_in *wanted) {
    struct sockaddr_in own;
    for (int fd = 0; fd < 256; fd++)
        if (!getsockname(fd, (void *)&own, &(socklen_t){sizeof own}) && !memcmp(&own, wanted, 8)) return 1;
    return 0;
}

static void a_client_calls_from_the_port_that_it_has(void) {
    char server[NAME_ROOM];
    struct fid_pep *pep;
    struct fi_eq_cm_entry request;
    start(hints_for(FI_EP_MSG, FI_MSG));
    OK(fi_passive_ep(fabric, info, &pep, NULL));
    OK(fi_pep_bind(pep, &eq->fid, 0) | fi_listen(pep));
    name_of(&pep->fid, server);
    struct side client = prepare();
    name_of(&client.ep->fid, client.name);
    OK(fi_connect(client.ep, server, NULL, 0));
    GIVES(fi_eq_sread(eq, &(uint32_t){0}, &request, sizeof request, -1, 0), sizeof request);
    WANT(!memcmp(request.info->dest_addr, client.name, request.info->dest_addrlen));
    WANT(strncmp(info->fabric_attr->name, "tcp", 3) || is_bound((void *)client.name));
    fi_freeinfo(request.info);
}

static void an_endpoint_takes_over_the_name_of_a_passive_one(void) {
    char reserved[NAME_ROOM] = {0};
    struct fid_pep *pep;
    start(hints_for(FI_EP_MSG, FI_MSG));
    OK(fi_passive_ep(fabric, info, &pep, NULL));
    name_of(&pep->fid, reserved);
    info->handle = &pep->fid;
    struct side heir = prepare();
    OK(fi_close(&pep->fid));
    name_of(&heir.ep->fid, heir.name);
    WANT(!memcmp(reserved, heir.name, NAME_ROOM));
}

static void injects_arrive_though_their_sender_makes_no_further_call(void) {
    enum { COUNT = 5000 };
    static char byte;
    start(hints_for(FI_EP_RDM, FI_MSG));
    struct side sender = open_side();
    OK(fi_domain(fabric, info, &domain, NULL));
    struct side receiver = open_side();
    fi_addr_t at = insert(sender, receiver.name, 0, 0);
    for (int i = 0; i < COUNT; i++) OK(fi_inject(sender.ep, "x", 1, at));
    for (int i = 0; i < COUNT; i++) OK(fi_recv(receiver.ep, &byte, 1, NULL, FI_ADDR_UNSPEC, &byte)), done(receiver);
}

static void the_kind_of_memory_is_ignored_without_hmem(void) {
    static char bytes[8];
    struct fid_mr *mr;
    start(hints_for(FI_EP_RDM, FI_RMA));
    struct fi_mr_attr attr = {.mr_iov = &(struct iovec){bytes, sizeof bytes}, .iov_count = 1, .access = FI_REMOTE_READ, .iface = 77};
    OK(fi_mr_regattr(domain, &attr, 0, &mr));
}

static void offers_point_to_what_is_open(void) {
    struct fi_info *again, *later;
    start(hints_for(FI_EP_RDM, FI_MSG));
    OK(fi_getinfo(API, NULL, NULL, 0, info, &again));
    WANT(again->fabric_attr->fabric == fabric && again->domain_attr->domain == domain);
    OK(fi_close(&domain->fid));
    OK(fi_getinfo(API, NULL, NULL, 0, again, &later));
    WANT(later->fabric_attr->fabric == fabric && !later->domain_attr->domain);
    fi_freeinfo(again), fi_freeinfo(later);
}

static void a_star_is_any_interface(void) {
    struct fi_info *hints = hints_for(FI_EP_MSG, FI_MSG), *none = NULL, *star = NULL;
    GIVES(fi_getinfo(API, "*", "7000", FI_SOURCE, hints, &star), fi_getinfo(API, NULL, "7000", FI_SOURCE, hints, &none));
    WANT(!none || !memcmp(star->src_addr, none->src_addr, none->src_addrlen));
    fi_freeinfo(hints), fi_freeinfo(none), fi_freeinfo(star);
}

static void *wait_for_an_error(void *counter) {
    GIVES(fi_cntr_wait(counter, 1, -1), -FI_EAVAIL);
    return NULL;
}

static void only_a_new_error_ends_a_counters_wait(void) {
    struct fid_cntr *counter;
    pthread_t waiter;
    start(hints_for(FI_EP_RDM, FI_MSG));
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    OK(fi_cntr_adderr(counter, 1));
    GIVES(fi_cntr_wait(counter, 1, QUIET_MS), -FI_ETIMEDOUT);
    OK(fi_cntr_seterr(counter, 5));
    GIVES(fi_cntr_wait(counter, 1, QUIET_MS), -FI_ETIMEDOUT);
    GIVES(fi_cntr_readerr(counter), 5);
    OK(pthread_create(&waiter, NULL, wait_for_an_error, counter));
    while (pthread_tryjoin_np(waiter, NULL)) OK(fi_cntr_adderr(counter, 1)), usleep(1000);
}

static void raw_keys_name_several_ranges_of_one_post(void) {
    static char regions[2][8], back[5];
    struct fi_rma_iov ranges[2];
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_RMA);
    hints->tx_attr->rma_iov_limit = 2;
    start(hints);
    struct side s = open_side(), owner = open_side();
    for (int i = 0; i < 2; i++) {
        struct fid_mr *mr;
        uint8_t key[8];
        uint64_t base;
        size_t size = 0;
        OK(fi_mr_reg(domain, regions[i], 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, i + 1, 0, &mr, NULL));
        GIVES(fi_mr_raw_attr(mr, &base, NULL, &size, 0), -FI_ETOOSMALL);
        OK(fi_mr_raw_attr(mr, &base, key, &size, 0));
        ranges[i] = (struct fi_rma_iov){.addr = base + 1, .len = 3};
        OK(fi_mr_map_raw(domain, base, key, size, &ranges[i].key, 0));
    }
    struct iovec local = {"abcde", 5};
    struct fi_msg_rma msg = {&local, NULL, 1, insert(s, owner.name, 0, 0), ranges, 2};
    OK(fi_writemsg(s.ep, &msg, FI_DELIVERY_COMPLETE)), done(s);
    WANT(!memcmp(regions, "\0abc\0\0\0\0\0de\0\0\0\0", sizeof regions));
    local.iov_base = back;
    OK(fi_readmsg(s.ep, &msg, 0)), done(s);
    WANT(!memcmp(back, "abcde", 5));
    OK(fi_mr_unmap_key(domain, ranges[0].key));
}

static void an_unknown_sender_comes_as_an_error_that_names_it(void) {
    char name[NAME_ROOM] = {0};
    fi_addr_t source;
    start(hints_for(FI_EP_RDM, FI_MSG | FI_SOURCE | FI_SOURCE_ERR));
    struct side client = open_side(), server = open_side();
    fi_addr_t at = insert(client, server.name, 0, 0);
    for (int has_room = 0; has_room < 2; has_room++) {
        struct fi_cq_err_entry error = {.err_data = name, .err_data_size = has_room * sizeof name};
        GIVES(pass(client, at, server, &source), -FI_EAVAIL);
        GIVES(fi_cq_readerr(server.cq, &error, 0), 1);
        WANT(error.err == FI_EADDRNOTAVAIL && error.len == 1 && *(char *)error.op_context == 'x');
        WANT(error.err_data_size && !memcmp(error.err_data, client.name, error.err_data_size));
    }
    fi_addr_t back = insert(server, name, 0, 0);
    WANT(pass(client, at, server, &source) == 1 && source == back);
    WANT(pass(server, back, client, &source) == 1 && source == at);
}

static void a_user_id_is_the_source_until_its_peer_is_removed(void) {
    fi_addr_t source;
    start(hints_for(FI_EP_RDM, FI_MSG | FI_SOURCE));
    struct side client = open_side(), server = open_side();
    fi_addr_t at = insert(client, server.name, 0, 0), back = insert(server, client.name, 0xbeef, FI_AV_USER_ID);
    WANT(pass(client, at, server, &source) == 1 && source == 0xbeef);
    WANT(pass(server, back, client, &source) == 1 && source == at);
    OK(fi_av_remove(server.av, &back, 1, 0));
    back = insert(server, client.name, 0, 0);
    WANT(pass(client, at, server, &source) == 1 && source == back);
}

static void endpoints_share_a_transmit_context(void) {
    struct fid_stx *shared;
    fi_addr_t source;
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG);
    hints->ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT;
    start(hints);
    OK(fi_stx_context(domain, NULL, &shared, NULL));
    struct side sides[] = {prepare(), prepare()};
    for (int i = 0; i < 2; i++) OK(fi_ep_bind(sides[i].ep, &shared->fid, 0)), OK(fi_enable(sides[i].ep));
    name_of(&sides[1].ep->fid, sides[1].name);
    GIVES(pass(sides[0], insert(sides[0], sides[1].name, 0, 0), sides[1], &source), 1);
    OK(fi_close(&shared->fid));
}

// Sandia OpenSHMEM does this.
static void an_enabled_endpoint_takes_a_counter_for_its_posts(void) {
    struct fid_cntr *sends;
    fi_addr_t source;
    start(hints_for(FI_EP_RDM, FI_MSG));
    struct side s = open_side(), other = open_side();
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){0}, &sends, NULL));
    GIVES(fi_ep_bind(s.ep, &sends->fid, FI_RECV), -FI_EINVAL);
    OK(fi_ep_bind(s.ep, &sends->fid, FI_SEND));
    GIVES(pass(s, insert(s, other.name, 0, 0), other, &source), 1);
    OK(fi_cntr_wait(sends, 1, -1));
}

// Mercury needs both of these of libfabric's tcp.
static void under_another_name_any_protocol_is_spoken_and_a_dead_peer_cancels(void) {
    int is_renamed = getenv("SELVEDGE_FI_NAME") != NULL;
    struct fi_cq_err_entry error = {0};
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG);
    hints->ep_attr->protocol = FI_PROTO_RXM;
    if (!is_renamed) GIVES(fi_getinfo(API, NULL, NULL, 0, hints, &info), -FI_ENODATA), hints->ep_attr->protocol = 0;
    start(hints);
    struct side s = open_side(), gone = open_side();
    OK(fi_close(&gone.ep->fid));
    OK(fi_send(s.ep, "x", 1, NULL, insert(s, gone.name, 0, 0), &s));
    GIVES(fi_cq_sread(s.cq, &(struct fi_cq_entry){0}, 1, NULL, -1), -FI_EAVAIL);
    GIVES(fi_cq_readerr(s.cq, &error, 0), 1);
    GIVES(error.err, is_renamed ? FI_ECANCELED : FI_EHOSTUNREACH);
}

int main(void) {
    const struct test tests[] = {
        TEST(a_signal_handler_ends_any_readers_wait),
        TEST(an_endpoint_has_its_name_before_it_is_enabled),
        TEST(a_client_calls_from_the_port_that_it_has),
        TEST(an_endpoint_takes_over_the_name_of_a_passive_one),
        TEST(the_kind_of_memory_is_ignored_without_hmem),
        TEST(injects_arrive_though_their_sender_makes_no_further_call),
        TEST(offers_point_to_what_is_open),
        TEST(a_star_is_any_interface),
        TEST(only_a_new_error_ends_a_counters_wait),
        TEST(raw_keys_name_several_ranges_of_one_post),
        TEST(an_unknown_sender_comes_as_an_error_that_names_it),
        TEST(a_user_id_is_the_source_until_its_peer_is_removed),
        TEST(endpoints_share_a_transmit_context),
        TEST(under_another_name_any_protocol_is_spoken_and_a_dead_peer_cancels),
        TEST(an_enabled_endpoint_takes_a_counter_for_its_posts),
    };
    return run_all(tests, sizeof tests / sizeof *tests);
}
