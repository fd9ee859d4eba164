/* Runs one table as AArch64 code, with the pool's own workers on real threads.
 *
 *     harness MEMORY
 *
 * MEMORY is the code and data of a run, which emulator.py lays out. It is mapped shared, so results end up in the file.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Each list is a count and then its items. */
struct header {
    void *base;
    int64_t (*runner)(int64_t, int64_t, int64_t);
    void *(*worker)(void *);
    int64_t frame, position, registers, status;
    int64_t *imports; /* For each function of the C library: the word that needs its address, and its name. */
    int64_t *workers; /* For each: its part of the pool, and the word that needs its lock. */
    int64_t *acquire, *release, *yield;
};

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "harness: %s\n", what);
        exit(1);
    }
}

static void acquire(sem_t *lock) {
    while (sem_wait(lock)) {}
}

int main(int count, char **arguments) {
    require(count == 2, "give a file");
    int file = open(arguments[1], O_RDWR);
    void *base;
    require(read(file, &base, sizeof base) == sizeof base, "the file cannot be read");
    struct header *header = mmap(base, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE | PROT_EXEC, MAP_SHARED, file, 0);
    require(header == base, "the address is taken");

    for (int64_t i = 1; i <= header->imports[0]; i += 2) {
        void *function = dlsym(RTLD_DEFAULT, (char *)header->imports[i + 1]);
        require(function != NULL, (char *)header->imports[i + 1]);
        *(void **)header->imports[i] = function;
    }
    *header->acquire = (int64_t)acquire;
    *header->release = (int64_t)sem_post;
    *header->yield = (int64_t)sched_yield;
    for (int64_t i = 1; i <= header->workers[0]; i += 2) {
        sem_t *lock = malloc(sizeof *lock);
        pthread_t thread;
        sem_init(lock, 0, 0);
        *(sem_t **)header->workers[i + 1] = lock;
        require(!pthread_create(&thread, NULL, header->worker, (void *)header->workers[i]), "no thread");
    }
    header->status = header->runner(header->frame, header->position, header->registers);
    _exit(0);
}
