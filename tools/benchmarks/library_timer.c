// Times the library "net" for library.py, with arrays from malloc. "ports.h" defines INPUTS, SIZES and RUN.
// It reads the inputs from the file that it is given, and prints a line when it has the first result. Then for each
// "CALLS MEGABYTES" on stdin it prints the median seconds of that many calls, with that much memory written between them.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "net.h"
#include "ports.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int count, char **words) {
  const size_t sizes[] = {SIZES};
  void *arrays[sizeof sizes / sizeof *sizes];
  FILE *file = fopen(words[1], "rb");
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
    arrays[i] = malloc(sizes[i]);
    if (i < INPUTS && fread(arrays[i], sizes[i], 1, file) != 1) return 1;
  }
  net *instance = net_create(1);
  if (RUN) return 1;
  puts("done");
  for (size_t calls, megabytes; !fflush(stdout) && scanf("%zu %zu", &calls, &megabytes) == 2;) {
    double *times = malloc(calls * sizeof(double));
    char *volatile other = malloc(megabytes << 20);
    for (size_t call = 0; call < calls; call++) {
      for (size_t at = 0; at < megabytes << 20; at += 64) other[at]++;
      const double start = now();
      RUN;
      times[call] = now() - start;
    }
    qsort(times, calls, sizeof(double), ascending);
    printf("%.9f\n", times[calls / 2]);
    free(times), free(other);
  }
}
