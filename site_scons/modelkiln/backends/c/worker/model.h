// What the generated tables of one model give to runtime.c. Neither includes a header, so a cross build needs no sysroot.

typedef unsigned long Size;

// One of `run`'s arrays. A pointer that is not a multiple of `alignment` is copied through `place` in the instance's memory.
typedef struct { Size size, place, alignment; } Port;
// `base` is a port's index, or one of these.
enum { MEMORY = -1, WEIGHTS = -2, NUMBER = -3 };
typedef struct { long base; Size offset; } Argument;
// A step takes the next `arguments` of the model's, and up to `parts` threads can share it.
typedef struct { const void *kernel; unsigned arguments, parts; } Step;
// Bits that the CPU must report: in one register of x86's cpuid, or in the entry `leaf` of Arm's auxiliary vector.
typedef struct { unsigned leaf, subleaf, word; Size bits; } Need;

// One variant. From `widest` to `state_size`, and in its needs and weights, it is like all the others.
typedef struct {
  const Port *ports;
  const Step *steps;
  const Argument *arguments;
  const Need *needs;
  const char *weights;
  // Calls a kernel with as many arguments as the model's widest one has.
  void (*call_wide)(const void *kernel, char *const *arguments);
  // The inputs are the first ports.
  Size input_count, port_count, step_count, argument_count, widest, need_count, most_threads;
  // The state is at the start of the instance's memory.
  Size weight_size, memory_size, state_size;
  // Where in the memory the steps write the number of a refusal, or -1, and what `run` adds to that number.
  long refusal_place, earlier_refusals;
} Model;

typedef struct Instance Instance;

// Each library has its own copy of the runtime, so libraries from different versions of modelkiln link together.
#pragma GCC visibility push(hidden)
Instance *NAMED(create)(const Model *models, Size count, int threads);
int NAMED(run)(Instance *instance, Size variant, char *const *given);
void NAMED(reset)(Instance *instance);
void NAMED(destroy)(Instance *instance);
char *NAMED(memory)(Instance *instance);
#pragma GCC visibility pop
