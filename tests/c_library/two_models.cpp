// `first` is exp(x) and `second` is 3 log(x). Several threads chain them, each with handles of its own.
#include <dirent.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cassert>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#include "first.h"
#include "second.h"

alignas(64) static char weights[4096];
static size_t size;

static int threads_alive() {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

static void chain(first_model *first, second_model *second) {
    std::vector<float> numbers(100000);
    for (size_t i = 0; i < numbers.size(); i++) numbers[i] = float(i % 7);
    ferrule_tensor x, middle, y;
    assert(first_input(0, &x) == FERRULE_OK);
    x.shape[0] = int64_t(numbers.size());
    x.data = numbers.data();
    assert(first_run(first, &x, &middle, nullptr) == FERRULE_OK);
    assert(second_run(second, &middle, &y, nullptr) == FERRULE_OK);
    assert(y.shape[0] == x.shape[0]);
    for (size_t i = 0; i < numbers.size(); i++) {
        assert(std::fabs(static_cast<const float *>(y.data)[i] - 3 * numbers[i]) < 1e-4f);
    }
    x.data = reinterpret_cast<const char *>(numbers.data()) + 1;
    assert(first_run(first, &x, &middle, nullptr) == FERRULE_BAD_INPUT);
}

static void serve(bool forks) {
    first_model *first;
    second_model *second;
    assert(first_create("first.weights", 3, &first, nullptr) == FERRULE_OK);
    assert(second_create_from_memory(weights, size, 2, &second, nullptr) == FERRULE_OK);
    for (int round = 0; round < 3; round++) chain(first, second);
    assert(first_run(first, nullptr, nullptr, nullptr) == FERRULE_BAD_ARGUMENT);
    pid_t child = forks ? fork() : -1;
    if (child == 0) chain(first, second);
    first_destroy(first);
    second_destroy(second);
    if (child == 0) _exit(0);
    int status;
    if (forks) assert(waitpid(child, &status, 0) == child && status == 0);
}

int main() {
    FILE *file = fopen("second.weights", "rb");
    size = fread(weights, 1, sizeof weights, file);
    fclose(file);

    ferrule_tensor tensor;
    assert(FIRST_INPUTS == 1 && SECOND_OUTPUTS == 1 && SECOND_STATES == 0);
    assert(second_output(0, &tensor) == FERRULE_OK && !strcmp(tensor.name, "y") && !tensor.data);
    assert(tensor.type == FERRULE_FLOAT32 && tensor.element_size == 4 && tensor.rank == 1 && tensor.shape[0] == -1);
    assert(second_output(1, &tensor) == FERRULE_BAD_ARGUMENT && first_input(0, nullptr) == FERRULE_BAD_ARGUMENT);

    first_model *model;
    assert(first_create_from_memory(weights, size, 1, &model, nullptr) == FERRULE_BAD_WEIGHTS && !model);
    assert(first_create_from_memory(weights + 8, size, 1, &model, nullptr) == FERRULE_BAD_ARGUMENT);
    assert(first_create(nullptr, 1, &model, nullptr) == FERRULE_BAD_ARGUMENT);
    assert(first_create("first.weights", 1, nullptr, nullptr) == FERRULE_BAD_ARGUMENT);
    assert(first_run(nullptr, &tensor, &tensor, nullptr) == FERRULE_BAD_ARGUMENT);
    first_destroy(nullptr);

    for (int threads : {4, 0}) {
        assert(first_create("first.weights", threads, &model, nullptr) == FERRULE_OK);
        printf("%d ", threads_alive());
        first_destroy(model);
        while (threads_alive() > 1) std::this_thread::yield();  // A joined thread is listed a moment longer.
    }

    serve(true);
    std::thread one(serve, false), other(serve, false);
    one.join();
    other.join();
    puts("done");
}
