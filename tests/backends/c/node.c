// A user's program, valid as C and as C++. It links two models, and writes one call's features to stdout.
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "net.h"
#include "other-net.h"

#ifdef COUNTS_ALLOCATIONS
// These replace libc's, for libc itself too.
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);
static volatile long allocations;
void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void *aligned_alloc(size_t alignment, size_t size) { return allocations++, __libc_memalign(alignment, size); }
#endif

typedef struct { float features[NET_FEATURES_SIZE], picked[NET_PICKED_SIZE]; int64_t positive[3]; int32_t count; } Results;

static float image[NET_IMAGE_SIZE];
static Results first;
static const int64_t ids[] = {0, 1, 2};

static int run(net *instance, const int64_t *chosen, Results *to) {
  return net_run(instance, image, chosen, to->features, to->picked, to->positive, &to->count);
}

static void run_and_compare(net *instance) {
  Results *results = (Results *)malloc(sizeof(Results));
  assert(run(instance, ids, results) == 0 && !memcmp(results->features, first.features, sizeof first.features));
  free(results);
}

static void *share_an_instance(void *shared) {
  net *own = net_create(2);
  for (int turn = 0; turn < 4; turn++) run_and_compare(own), run_and_compare((net *)shared);
  net_destroy(own);
  return NULL;
}

static double seconds_of(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double helpers_seconds(void) { return seconds_of(CLOCK_PROCESS_CPUTIME_ID) - seconds_of(CLOCK_THREAD_CPUTIME_ID); }

// Each call adds 1, -1 and 2 to the first three numbers of the state.
static void check_state_and_errors(net *one, net *other) {
  static Results results;
  const int64_t outside[] = {0, 99, 2};
  assert(first.count == 2 && first.positive[0] == 0 && first.positive[1] == 2 && first.picked[2] == 2);
  assert(run(one, ids, &results) == 0 && results.picked[2] == 4);
  assert(run(other, ids, &results) == 0 && results.picked[2] == 2);
  assert(strstr(net_error(run(one, outside, &results)), "out of range") && net_state_h(one)[2] == 4);
  assert(run(one, NULL, &results) == -1 && run(NULL, ids, &results) == -1);
  net_reset(one);
  net_state_h(one)[1] = 8;
  assert(run(one, ids, &results) == 0 && results.picked[2] == 2 && results.picked[1] == 7 && results.count == 3);
  assert(!net_create(-1) && errno == EINVAL);
}

// The arrays have their exact sizes, at each alignment. Then the output takes the input's place.
static void check_placements(net *instance) {
  static Results rest;
  for (size_t offset = 0; offset < 70; offset += offset < 4 ? 1 : 12) {
    char *in = (char *)malloc(offset + sizeof image), *out = (char *)malloc(offset + sizeof first.features);
    float *features = (float *)(void *)(out + offset);
    const float *given = (const float *)memcpy(in + offset, image, sizeof image);
    assert(net_run(instance, given, ids, features, rest.picked, rest.positive, &rest.count) == 0);
    assert(!memcmp(out + offset, first.features, sizeof first.features));
    free(in), free(out);
  }
  memcpy(rest.features, image, sizeof image);
  assert(net_run(instance, rest.features, ids, rest.features, rest.picked, rest.positive, &rest.count) == 0);
  assert(!memcmp(rest.features, first.features, sizeof first.features));
}

static void check_the_other_model(void) {
  other_net *instance = other_net_create(1);
  float values[OTHER_NET_INPUT_CLASS_SIZE] = {1.5f, -2.5f, 3.25f, 0, 9}, same[5];
  // In place, where a second kernel still needs the input.
  assert(other_net_run(instance, values, values, same) == 0 && values[0] == 1 && values[1] == -3 && same[2] == 3.25f);
  other_net_destroy(instance);
}

int main(void) {
  net *one = net_create(1), *three = net_create(3);
  if (!one) return puts(errno == ENOTSUP ? "unsupported" : "failed"), 1;
  assert(fread(image, sizeof image, 1, stdin) == 1);
#ifdef COUNTS_ALLOCATIONS
  static Results unread;
  const long before = allocations;
  assert(run(one, ids, &unread) == 0 && run(three, ids, &unread) == 0 && before > 0 && allocations == before);
  net_reset(one), net_reset(three);
#endif
  assert(run(one, ids, &first) == 0);
  check_state_and_errors(one, three);
  check_placements(three);
  check_the_other_model();

  alarm(100);
  for (const double start = helpers_seconds(); helpers_seconds() < start + 0.01;) run_and_compare(three);
  pthread_t callers[2];
  for (int i = 0; i < 2; i++) assert(pthread_create(&callers[i], NULL, share_an_instance, three) == 0);
  for (int i = 0; i < 2; i++) pthread_join(callers[i], NULL);

  int status = 1;
  if (!fork()) run_and_compare(three), net_destroy(three), _exit(0);
  assert(wait(&status) > 0 && status == 0);
  net_destroy(one), net_destroy(three), net_destroy(NULL);
  return fwrite(first.features, sizeof first.features, 1, stdout) != 1;
}
