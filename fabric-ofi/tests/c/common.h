// What the C tests share. They use libfabric's public API alone.
#define _GNU_SOURCE
#include <poll.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define API FI_VERSION(1, 17)
#define WATCHDOG_SECONDS 120
// How long something that must not happen is given to happen.
#define QUIET_MS 50

#define WANT(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), _exit(1)))
#define GIVES(call, expected) returned((long)(call), (long)(expected), #call, __FILE__, __LINE__)
#define OK(call) GIVES(call, 0)

static inline void returned(long got, long expected, const char *call, const char *file, int line) {
    if (got == expected) return;
    fprintf(stderr, "%s:%d: %s gave %ld (%s), not %ld\n", file, line, call, got, fi_strerror(-got), expected);
    _exit(1);
}

static inline struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps) {
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("selvedge");
    hints->ep_attr->type = type;
    hints->caps = caps;
    return hints;
}

// Frees the hints.
static inline struct fi_info *best(struct fi_info *hints) {
    struct fi_info *info;
    OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
    fi_freeinfo(hints);
    return info;
}

static inline int fd_of(struct fid *fid) {
    int fd;
    OK(fi_control(fid, FI_GETWAIT, &fd));
    return fd;
}

static inline int readable(int fd, int ms) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, ms) == 1; }

static inline void reap(pid_t child) {
    int status;
    WANT(waitpid(child, &status, 0) == child && status == 0);
}

struct test { const char *name; void (*run)(void); };
#define TEST(name) {#name, name}

// Runs each test in a process of its own, which then exits with its objects still open.
static inline int run_all(const struct test *tests, size_t count) {
    // Loading libfabric's providers is slow, so it is done once.
    struct fi_info *providers;
    OK(fi_getinfo(API, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &providers));
    fi_freeinfo(providers);
    for (size_t i = 0; i < count; i++) {
        int status;
        if (!fork()) alarm(WATCHDOG_SECONDS), tests[i].run(), exit(0);
        wait(&status);
        if (status) return fprintf(stderr, "%s failed with status %#x\n", tests[i].name, status), 1;
    }
    return printf("%zu passed\n", count), 0;
}
