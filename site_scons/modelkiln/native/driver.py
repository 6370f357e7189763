"""The C text that starts every linked program. It walks the program's table, and shares large steps among threads.

tinygrad calls a program with its buffers, and the caller then runs every step. `Session` passes NULL and a pool first.
The driver calls no library by name, so the pool brings the addresses of the functions that it sleeps and wakes with.

The caller never waits for a part that no thread has begun. So a call ends even if no helper ever gets a core.
"""

import ctypes

from modelkiln.kernels.kernel import PART

# tinygrad passes a program at most 63 buffers.
MOST_PARAMETERS, MOST_ARGUMENTS, MOST_THREADS = 62, 24, 256
# The table starts here. The word before it holds the most threads that the program can keep busy.
TABLE_AT = 8192
# The number of parts of a step that is a program itself, and so takes the pool.
WHOLE_POOL = 0xFFFFFFFF


class Pool(ctypes.Structure):
    """The memory that a pool's threads share. It starts as zeros, at a multiple of 64 bytes."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("lock", "unlock", "wait", "wake")),
        *((name, ctypes.c_int64) for name in ("threads", "is_calling", "is_closed", "_unused")),
        *((name, ctypes.c_char * 128) for name in ("mutex", "has_work", "is_done")),
        ("_the_drivers_own", ctypes.c_char * (512 + 64 * MOST_THREADS)),
    )


_PARAMETERS = [f"p{i}" for i in range(MOST_PARAMETERS + 2)]
# A C library's runtime has this text too.
POOL = (
    f"#define MOST_ARGUMENTS {MOST_ARGUMENTS}\n#define WHOLE_POOL {WHOLE_POOL}u\n{PART}"
    + """
#define LINE __attribute__((aligned(64)))
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define ADD(word, amount) __atomic_add_fetch(&(word), amount, __ATOMIC_SEQ_CST)
#if defined __x86_64__
#define RELAX() __builtin_ia32_pause()
#define GET_MODE(mode) mode = __builtin_ia32_stmxcsr()
#define SET_MODE(mode) __builtin_ia32_ldmxcsr(mode)
#elif defined __aarch64__
#define RELAX() __asm__ volatile("isb")
#define GET_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define SET_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode))
#else
#define RELAX()
#define GET_MODE(mode)
#define SET_MODE(mode)
#endif
// Some 0.3 ms. Waking a thread takes far longer than the gap between two steps.
#define SPINS 16384
typedef struct {
  int (*lock)(void *), (*unlock)(void *), (*wait)(void *, void *), (*wake)(void *);
  long threads, is_calling, is_closed;
  LINE char mutex[128], has_work[128], is_done[128];
  LINE unsigned step_number, parts;
  unsigned long float_mode;  // the caller's rounding, and whether it flushes subnormals
  void (*kernel)(void *, const Part *);
  char *arguments[MOST_ARGUMENTS];
  LINE unsigned unfinished;
  LINE unsigned sleeping_helpers, is_caller_asleep;
  // For each thread, its next part in the low half of a word, and the end of its parts in the high half.
  struct { LINE unsigned parts; } queues[];
} Pool;

static __attribute__((noinline)) void wake(Pool *pool, char *condition) {
  pool->lock(pool->mutex), pool->unlock(pool->mutex), pool->wake(condition);
}

// A thread starts with its own parts, whose inputs it has most likely cached, and then takes what the others have left.
static __attribute__((noinline)) void work(Pool *pool, const long own) {
  for (long turn = own; turn < own + pool->threads; turn++) {
    const long thread = turn < pool->threads ? turn : turn - pool->threads;
    unsigned *queue = &pool->queues[thread].parts;
    for (unsigned seen = LOAD(*queue); (seen & 0xffff) < seen >> 16; seen = LOAD(*queue)) {
      if (!__atomic_compare_exchange_n(queue, &seen, seen + 1, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) continue;
      // The step cannot change while this part is unfinished.
      Part part = {pool->arguments, seen & 0xffff, pool->parts};
      if (own) SET_MODE(pool->float_mode);
      pool->kernel(0, &part);
      if (ADD(pool->unfinished, -1) == 0) {
        if (LOAD(pool->is_caller_asleep)) wake(pool, pool->is_done);
        return;
      }
    }
  }
}

static __attribute__((noinline)) void serve(Pool *pool, long thread) {
  for (unsigned seen = 0; !LOAD(pool->is_closed);) {
    #pragma nounroll
    for (long spin = 0; spin < SPINS && LOAD(pool->step_number) == seen && LOAD(pool->is_calling); spin++) RELAX();
    if (LOAD(pool->step_number) == seen) {
      pool->lock(pool->mutex), ADD(pool->sleeping_helpers, 1);
      while (LOAD(pool->step_number) == seen && !LOAD(pool->is_closed)) pool->wait(pool->has_work, pool->mutex);
      ADD(pool->sleeping_helpers, -1), pool->unlock(pool->mutex);
    }
    seen = LOAD(pool->step_number);
    work(pool, thread);
  }
}

static __attribute__((noinline)) void share(Pool *pool, unsigned most) {
  // A long step has several parts for each thread, so that a slower core can hand some over.
  const unsigned threads = pool->threads, finer = most / (16 * threads);
  const unsigned parts = most < threads ? most : threads * (finer < 1 ? 1 : finer > 8 ? 8 : finer);
  pool->parts = parts;
  GET_MODE(pool->float_mode);
  __atomic_store_n(&pool->unfinished, parts, __ATOMIC_RELAXED);
  #pragma nounroll
  for (unsigned thread = 0, start = 0, end; start < parts; thread++, start = end) {
    end = start + (parts < threads ? 1 : parts / threads);
    __atomic_store_n(&pool->queues[thread].parts, end << 16 | start, __ATOMIC_RELEASE);
  }
  ADD(pool->step_number, 1);
  if (LOAD(pool->sleeping_helpers)) wake(pool, pool->has_work);
  work(pool, 0);
  #pragma nounroll
  for (long spin = 0; spin < SPINS && LOAD(pool->unfinished); spin++) RELAX();
  if (!LOAD(pool->unfinished)) return;
  // The helper may be waiting for this very core.
  pool->lock(pool->mutex), ADD(pool->is_caller_asleep, 1);
  while (LOAD(pool->unfinished)) pool->wait(pool->is_done, pool->mutex);
  ADD(pool->is_caller_asleep, -1), pool->unlock(pool->mutex);
}
"""
)
# The driver reads only the parameters that a step names, and a kernel reads only its own arguments.
# `run(NULL, NULL, pool, number)` serves as the helper with that number, until the pool is closed.
DRIVER = f"""
{POOL}
typedef void (*Kernel)({", ".join(["char *"] * MOST_ARGUMENTS)});
__attribute__((visibility("hidden"))) void run({", ".join(f"char *{name}" for name in _PARAMETERS)}) {{
  if (!p0 && !p1) return serve((Pool *)p2, (long)p3);
  char *volatile all[] = {{{", ".join(_PARAMETERS)}}}, *volatile a[MOST_ARGUMENTS], *start = (char *)run;
  char *volatile *given = p0 ? all : all + 2;
  Pool *pool = p0 ? 0 : (Pool *)p1;
  for (const unsigned long *step = (void *)(start + {TABLE_AT}), *next; step[0]; step = next) {{
    const unsigned count = step[2], offered = step[2] >> 32;
    next = step + 3 + 2 * count;
    if (!offered) {{
      if (given[step[3]][step[4]]) next += (long)step[1];
      continue;
    }}
    const unsigned parts = pool && pool->threads > 1 && offered != WHOLE_POOL ? offered : 1;
    char *volatile *arguments = parts > 1 ? pool->arguments : a;
    if (pool && offered == WHOLE_POOL) *arguments++ = 0, *arguments++ = (char *)pool;
    #pragma nounroll
    for (unsigned i = 0; i < count; i++) arguments[i] = given[step[3 + 2 * i]] + step[4 + 2 * i];
    if (parts > 1) pool->kernel = (void *)(start + step[0]), share(pool, parts);
    else ((Kernel)(start + step[0]))({", ".join(f"a[{i}]" for i in range(MOST_ARGUMENTS))});
  }}
}}"""
