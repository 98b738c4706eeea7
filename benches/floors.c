// The machine's limits for messaging between two pinned processes.
// Build: cc -O2 -pthread floors.c -o floors
// Usage: floors [line|futex|epoll|relay|memcpy[=SIZE]|cma]...   Prints "name value unit" per floor.
#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void pin(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
}

static struct { _Alignas(128) atomic_uint word; } *side;
static int app_fd[2], relay_fd[2], poller;

static int watch(int fd) {
    int ep = epoll_create1(0);
    epoll_ctl(ep, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
    return ep;
}

static void sleep_on(int ep, int fd) {
    struct epoll_event event;
    eventfd_t count;
    while (epoll_wait(ep, &event, 1, -1) != 1) {}
    eventfd_read(fd, &count);
}

static void *relay(void *arg) {
    int me = (intptr_t)arg, ep = watch(relay_fd[me]);
    for (;;) {
        sleep_on(ep, relay_fd[me]);
        eventfd_write(app_fd[me], 1);
    }
    return NULL;
}

enum how { LINE, FUTEX, EPOLL, RELAY };

static void give(enum how how, int to, unsigned turn) {
    atomic_store_explicit(&side[to].word, turn, memory_order_release);
    if (how == FUTEX) syscall(SYS_futex, &side[to].word, FUTEX_WAKE, 1, 0, 0, 0);
    if (how == EPOLL) eventfd_write(app_fd[to], 1);
    if (how == RELAY) eventfd_write(relay_fd[to], 1);
}

static void take(enum how how, int me, unsigned turn) {
    if (how >= EPOLL) sleep_on(poller, app_fd[me]);
    while (atomic_load_explicit(&side[me].word, memory_order_acquire) != turn)
        if (how == FUTEX) syscall(SYS_futex, &side[me].word, FUTEX_WAIT, turn - 1, 0, 0, 0);
}

// Half a round trip: a bare cache line, a futex, an eventfd under epoll, or that relayed by a thread.
static void handoff(const char *name, enum how how, unsigned rounds) {
    side = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < 2; i++) app_fd[i] = eventfd(0, 0), relay_fd[i] = eventfd(0, 0);
    for (int me = 0; me < 2; me++) {
        if (fork()) continue;
        pin(me);
        pthread_t thread;
        if (how == RELAY) pthread_create(&thread, 0, relay, (void *)(intptr_t)me);
        poller = watch(app_fd[me]);
        double start = 0;
        for (unsigned turn = 1; turn <= rounds + rounds / 10; turn++) {
            if (turn == rounds / 10 + 1) start = now();
            if (me == 0) give(how, 1, turn), take(how, 0, turn);
            else take(how, 1, turn), give(how, 0, turn);
        }
        if (me == 0) printf("%s %.4f us\n", name, (now() - start) / rounds / 2 * 1e6);
        else if (how == RELAY) usleep(10000);
        exit(0);
    }
    while (wait(0) > 0) {}
}

// One core copying the same bytes again and again: in user space, or through the kernel.
static void copy(const char *name, int kernel) {
    size_t size = strchr(name, '=') ? atol(strchr(name, '=') + 1) : 1 << 20, rounds = (1 << 30) / (size + 512);
    char *from = memset(aligned_alloc(4096, size), 1, size), *to = memset(aligned_alloc(4096, size), 2, size);
    pid_t self = getpid();
    double start = now();
    for (size_t i = 0; i < rounds; i++) {
        if (kernel) process_vm_readv(self, &(struct iovec){to, size}, 1, &(struct iovec){from, size}, 1, 0);
        else memcpy(to, from, size);
        __asm__ volatile("" : : "r"(to) : "memory");
    }
    printf("%s %.0f MB/s\n", name, size * rounds / (now() - start) / 1e6);
}

int main(int argc, char **argv) {
    setvbuf(stdout, 0, _IOLBF, 0);
    for (int i = 1; i < argc; i++) {
        const char *name = argv[i];
        if (!strcmp(name, "line")) handoff(name, LINE, 30000);
        if (!strcmp(name, "futex")) handoff(name, FUTEX, 20000);
        if (!strcmp(name, "epoll")) handoff(name, EPOLL, 5000);
        if (!strcmp(name, "relay")) handoff(name, RELAY, 5000);
        if (!strncmp(name, "memcpy", 6)) copy(name, 0);
        if (!strcmp(name, "cma")) copy(name, 1);
    }
}
