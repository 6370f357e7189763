// The program that the check links with a library. A generated file includes the header and defines the `kiln_` names.
//
// A request on stdin is the arrays' offset in their pages, as a byte, then the inputs, then for each state a byte that says
// whether its value follows. The answer on stdout is the status, the seconds, the outputs and the state.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// `kiln_sizes` has the inputs, then the outputs, then the state.
extern const unsigned long kiln_inputs, kiln_outputs, kiln_states, kiln_sizes[];
void *kiln_start(int threads, char **states);
int kiln_call(void *instance, char **arrays);
void kiln_stop(void *instance);

enum { AT_END = 0xff, UNWRITTEN = 0xff, LACKS_INSTRUCTIONS = 3 };

// Whole pages between two that cannot be touched, so a kernel that strays from an array at either end is a crash.
typedef struct { char *start; size_t size; } Pages;

static void fail(const char *cause) { fputs(cause, stderr), exit(1); }

static Pages guarded(size_t size) {
  const size_t page = sysconf(_SC_PAGESIZE), usable = (size / page + 2) * page;
  char *start = mmap(0, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + page, usable, PROT_READ | PROT_WRITE)) fail("no memory for its arrays");
  return (Pages){start + page, usable};
}

static void receive(char *to, size_t size) {
  if (fread(to, 1, size, stdin) != size) fail("the request ended early");
}

static void require_unwritten(const char *from, const char *end) {
  while (from < end)
    if ((unsigned char)*from++ != UNWRITTEN) fail("it wrote outside an output");
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int count, char **words) {
  const size_t ports = kiln_inputs + kiln_outputs;
  char *arrays[ports + kiln_states + 1];
  Pages pages[ports + 1];
  void *instance = kiln_start(atoi(words[1]), arrays + ports);
  if (!instance && errno == ENOTSUP) return LACKS_INSTRUCTIONS;
  if (!instance) fail(strerror(errno));
  for (size_t i = 0; i < ports; i++) pages[i] = guarded(kiln_sizes[i]);
  for (int where; (where = getchar()) != EOF; fflush(stdout)) {
    for (size_t i = 0; i < ports; i++) {
      arrays[i] = pages[i].start + (where == AT_END ? pages[i].size - kiln_sizes[i] : (size_t)where);
      mprotect(pages[i].start, pages[i].size, PROT_READ | PROT_WRITE);
      memset(pages[i].start, UNWRITTEN, pages[i].size);
      if (i < kiln_inputs) receive(arrays[i], kiln_sizes[i]), mprotect(pages[i].start, pages[i].size, PROT_READ);
    }
    for (size_t i = ports; i < ports + kiln_states; i++)
      if (getchar()) receive(arrays[i], kiln_sizes[i]);
    const double start = now();
    const long status = kiln_call(instance, arrays);
    const double seconds = now() - start;
    for (size_t i = kiln_inputs; i < ports; i++) {
      require_unwritten(pages[i].start, arrays[i]);
      require_unwritten(arrays[i] + kiln_sizes[i], pages[i].start + pages[i].size);
    }
    fwrite(&status, sizeof status, 1, stdout), fwrite(&seconds, sizeof seconds, 1, stdout);
    for (size_t i = kiln_inputs; i < ports + kiln_states; i++) fwrite(arrays[i], 1, kiln_sizes[i], stdout);
  }
  kiln_stop(instance);
  return 0;
}
