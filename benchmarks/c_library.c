// Runs a library named `net` for c_library.py.
//
//     program WEIGHTS THREADS INPUTS
//
// INPUTS has each input's sizes as int64, then its elements. After the first result it prints its peak memory in kB,
// before `create` and now. Then for each number of seconds that it reads, it prints the times of runs for that long.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static long peak_kilobytes(void) {
    char line[256];
    long peak = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &peak);
    fclose(status);
    return peak;
}

static void check(ferrule_status status, const ferrule_error *error) {
    if (status != FERRULE_OK) {
        fprintf(stderr, "%s\n", error->message);
        exit(1);
    }
}

int main(int argc, char **argv) {
    static double stamps[1 << 20];
    ferrule_tensor inputs[NET_INPUTS], outputs[NET_OUTPUTS];
    ferrule_error error;
    net_model *model;
    FILE *file = argc == 4 ? fopen(argv[3], "rb") : NULL;
    if (!file) return 2;
    for (int i = 0; i < NET_INPUTS; i++) {
        net_input(i, &inputs[i]);
        size_t rank = inputs[i].rank, size = inputs[i].element_size;
        if (fread(inputs[i].shape, 8, rank, file) != rank) return 2;
        for (size_t axis = 0; axis < rank; axis++) size *= inputs[i].shape[axis];
        void *data = aligned_alloc(64, (size + 63) / 64 * 64);
        if (fread(data, 1, size, file) != size) return 2;
        inputs[i].data = data;
    }

    long before = peak_kilobytes();
    check(net_create(argv[1], atoi(argv[2]), &model, &error), &error);
    check(net_run(model, inputs, outputs, &error), &error);
    printf("%ld %ld\n", before, peak_kilobytes());
    fflush(stdout);

    for (double seconds; scanf("%lf", &seconds) == 1;) {
        size_t count = 0;
        do {
            check(net_run(model, inputs, outputs, &error), &error);
            stamps[count++] = now();
        } while (count < 2 || (count < sizeof stamps / sizeof *stamps && stamps[count - 1] < stamps[0] + seconds));
        for (size_t i = 1; i < count; i++) printf("%.9f ", stamps[i] - stamps[i - 1]);
        printf("\n");
        fflush(stdout);
    }
    net_destroy(model);
    return 0;
}
