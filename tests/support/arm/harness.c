/* Runs one table of steps as AArch64 code, with the pool's own workers on real threads.
 *
 *     harness IMAGE LIBRARY
 *
 * IMAGE is the memory of a run, which emulator.py lays out. It is mapped shared, so the results end up in the file.
 * LIBRARY holds the generated functions: f0 is the runner, f1 the worker, and the rest are kernels.
 */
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
    int64_t table, arena, arrays, status;
    int64_t *functions; /* Addresses of words that hold a function's number, and need its address. */
    int64_t *seats;     /* For each worker: its seat, and the word that needs its lock. */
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

static void *function(void *library, int64_t number) {
    char name[32];
    snprintf(name, sizeof name, "f%ld", number);
    void *found = dlsym(library, name);
    require(found != NULL, dlerror());
    return found;
}

int main(int count, char **arguments) {
    require(count == 3, "give an image and a library");
    int file = open(arguments[1], O_RDWR);
    void *base;
    require(read(file, &base, sizeof base) == sizeof base, "the image cannot be read");
    struct header *header = mmap(base, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(header == base, "the image's address is taken");
    void *library = dlopen(arguments[2], RTLD_NOW);
    require(library != NULL, dlerror());

    for (int64_t i = 1; i <= header->functions[0]; i++) {
        int64_t *word = (int64_t *)header->functions[i];
        *word = (int64_t)function(library, *word);
    }
    *header->acquire = (int64_t)acquire;
    *header->release = (int64_t)sem_post;
    *header->yield = (int64_t)sched_yield;
    for (int64_t i = 1; i <= header->seats[0]; i += 2) {
        sem_t *lock = malloc(sizeof *lock);
        pthread_t thread;
        sem_init(lock, 0, 0);
        *(sem_t **)header->seats[i + 1] = lock;
        require(!pthread_create(&thread, NULL, function(library, 1), (void *)header->seats[i]), "no thread");
    }
    int64_t (*run)(int64_t, int64_t, int64_t) = function(library, 0);
    header->status = run(header->table, header->arena, header->arrays);
    _exit(0);
}
