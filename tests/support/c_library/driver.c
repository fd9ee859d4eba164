// Makes the calls that a file lists, on a library named `net`, and writes what each gave. It is both C and C++.
//
//     driver WEIGHTS THREADS CALLS ANSWERS
//
// All is in int64 words. A tensor is its type, rank, sizes, count of bytes, and those bytes.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

enum { RUN, RESET, GET_STATE, SET_STATE, RUN_ON_OUTPUT };

static FILE *calls, *answers;
static int64_t allocations;

#ifdef __cplusplus
extern "C" {
#endif
int __real_posix_memalign(void **place, size_t alignment, size_t size);
int __wrap_posix_memalign(void **place, size_t alignment, size_t size) {
    allocations++;
    return __real_posix_memalign(place, alignment, size);
}
#ifdef __cplusplus
}
#endif

static int64_t get(void) {
    int64_t word;
    return fread(&word, 8, 1, calls) == 1 ? word : -1;
}

static void put(int64_t word) { fwrite(&word, 8, 1, answers); }

static void put_bytes(const void *data, int64_t size) {
    put(size);
    fwrite(data, 1, (size_t)size, answers);
}

static void get_tensor(ferrule_tensor *tensor) {
    memset(tensor, 0, sizeof *tensor);
    tensor->type = get();
    tensor->rank = get();
    for (int axis = 0; axis < tensor->rank; axis++) tensor->shape[axis] = get();
    size_t size = (size_t)get();
    void *data = size ? malloc(size) : NULL;
    if (size && fread(data, 1, size, calls) != size) abort();
    tensor->data = data;
}

static void put_tensor(const ferrule_tensor *tensor) {
    int64_t size = tensor->element_size;
    put_bytes(tensor->name, (int64_t)strlen(tensor->name));
    put(tensor->type);
    put(tensor->rank);
    for (int axis = 0; axis < tensor->rank; axis++) {
        put(tensor->shape[axis]);
        size *= tensor->shape[axis];
    }
    put_bytes(tensor->data, size);
}

static void answer(ferrule_status status, const ferrule_error *error, const ferrule_tensor *tensors, int count) {
    put(status);
    put(allocations);
    put_bytes(error->message, status ? (int64_t)strlen(error->message) : 0);
    put(count = status ? 0 : count);
    for (int i = 0; i < count; i++) put_tensor(&tensors[i]);
    allocations = 0;
}

int main(int argc, char **argv) {
    static ferrule_tensor inputs[NET_INPUTS + 1], outputs[NET_OUTPUTS + 1];
    ferrule_tensor state;
    ferrule_error error;
    net_model *model;
    if (argc != 5 || !(calls = fopen(argv[3], "rb")) || !(answers = fopen(argv[4], "wb"))) return 2;

    answer(net_create(argv[1], atoi(argv[2]), &model, &error), &error, NULL, 0);
    for (int64_t call; model && (call = get()) >= 0;) {
        if (call == RUN) {
            for (int i = 0; i < NET_INPUTS; i++) get_tensor(&inputs[i]);
            answer(net_run(model, inputs, outputs, &error), &error, outputs, NET_OUTPUTS);
            for (int i = 0; i < NET_INPUTS; i++) free((void *)inputs[i].data);
        } else if (call == RUN_ON_OUTPUT) {
            answer(net_run(model, outputs, outputs, &error), &error, outputs, NET_OUTPUTS);
        } else if (call == RESET) {
            answer(net_reset(model, &error), &error, NULL, 0);
        } else if (call == GET_STATE) {
            answer(net_get_state(model, (size_t)get(), &state, &error), &error, &state, 1);
        } else {
            size_t index = (size_t)get();
            get_tensor(&state);
            answer(net_set_state(model, index, &state, &error), &error, NULL, 0);
            free((void *)state.data);
        }
    }
    net_destroy(model);
    return fclose(calls) | fclose(answers);
}
