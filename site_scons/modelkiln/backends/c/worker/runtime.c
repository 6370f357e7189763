// The part of a library that is the same for every model. It follows model.h and the thread pool of native/driver.py.
// It is compiled for the oldest CPU of its architecture, so that `create` runs anywhere.

// As glibc and musl declare them on 64-bit Linux. Each opaque type fits in 128 bytes.
typedef struct { long words[16]; } Opaque;
void *aligned_alloc(Size, Size), *calloc(Size, Size), free(void *), *memcpy(void *, const void *, Size), *memset(void *, int, Size);
int *__errno_location(void), getpid(void), madvise(void *, Size, int), sched_getaffinity(int, Size, void *), sigfillset(void *);
int pthread_attr_init(void *), pthread_attr_setstacksize(void *, Size), pthread_attr_destroy(void *);
int pthread_create(Size *, void *, void *(*)(void *), void *), pthread_join(Size, void *), pthread_sigmask(int, void *, void *);
int pthread_mutex_init(void *, void *), pthread_mutex_lock(void *), pthread_mutex_unlock(void *), pthread_mutex_destroy(void *);
int pthread_cond_init(void *, void *), pthread_cond_wait(void *, void *), pthread_cond_broadcast(void *), pthread_cond_destroy(void *);
Size getauxval(Size);
enum { SIG_SETMASK = 2, ENOMEM = 12, EINVAL = 22, MADV_POPULATE_READ = 22, ENOTSUP = 95 };

enum { ALIGNMENT = 64, PAGE = 4096, STACK_SIZE = 8 << 20, IN_REGISTERS = 6 };

typedef struct { Pool *pool; long number; Size thread; } Helper;
// An argument that points into a port, and so changes from call to call.
typedef struct { Size argument, port, offset; } Use;

// One variant's arguments in an instance.
typedef struct { char **arguments; Use *uses; Size use_count; } Bound;

struct Instance {
  const Model *models;
  Bound *bound;
  Size variant_count;
  char *memory, **addresses;
  Opaque turn;
  Pool *pool;
  Helper *helpers;
  long helper_count;
  // A forked child has none of the helpers.
  int process;
};

static int cpu_suits(const Model *model) {
  for (const Need *need = model->needs; need < model->needs + model->need_count; need++) {
#if defined __x86_64__
    unsigned words[4], highest, saved = 0;
    __asm__("cpuid" : "=a"(highest), "=b"(words[1]), "=c"(words[2]), "=d"(words[3]) : "a"(need->leaf & 0x80000000));
    if (need->leaf > highest) return 0;
    __asm__("cpuid" : "=a"(words[0]), "=b"(words[1]), "=c"(words[2]), "=d"(words[3]) : "a"(need->leaf), "c"(need->subleaf));
    // Word 4 says which registers the operating system saves. Bit 27 of leaf 1 says that it can be read.
    if (need->word == 4 && words[2] >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    const Size found = need->word == 4 ? saved : words[need->word];
#else
    const Size found = getauxval(need->leaf);
#endif
    if (need->bits & ~found) return 0;
  }
  return 1;
}

static long usable_cores(void) {
  Size mask[128] = {0};
  long count = 0;
  sched_getaffinity(0, sizeof mask, mask);
  for (Size bit = 0; bit < 8 * sizeof mask; bit++) count += mask[bit / 64] >> bit % 64 & 1;
  return count;
}

// Writing the zeros now spares the first call its page faults.
static void *aligned_zeros(Size size) {
  size += ALIGNMENT - size % ALIGNMENT;
  void *memory = aligned_alloc(ALIGNMENT, size);
  return memory ? memset(memory, 0, size) : 0;
}

static void *help(void *given) {
  const Helper *helper = given;
  serve(helper->pool, helper->number);
  return 0;
}

static int start_helpers(Instance *self, long threads) {
  if (!(self->helpers = calloc(threads, sizeof(Helper)))) return 0;
  Pool *pool = self->pool = aligned_zeros(sizeof(Pool) + threads * sizeof pool->queues[0]);
  if (!pool) return 0;
  pool->lock = pthread_mutex_lock, pool->unlock = pthread_mutex_unlock;
  pool->wait = pthread_cond_wait, pool->wake = pthread_cond_broadcast;
  pool->threads = threads, self->process = getpid();
  pthread_mutex_init(pool->mutex, 0), pthread_cond_init(pool->has_work, 0), pthread_cond_init(pool->is_done, 0);
  Opaque attributes, all, usual;
  pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, STACK_SIZE);
  // The helpers inherit this mask, so the program's signals go to its own threads.
  sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &usual);
  for (Helper *helper = self->helpers; self->helper_count < threads - 1; helper++, self->helper_count++) {
    helper->pool = pool, helper->number = self->helper_count + 1;
    if (pthread_create(&helper->thread, &attributes, help, helper)) break;  // at a limit on threads, fewer do the work
  }
  pthread_sigmask(SIG_SETMASK, &usual, 0), pthread_attr_destroy(&attributes);
  return 1;
}

static int bind_arguments(const Model *model, char *memory, Bound *bound) {
  Size uses = 0;
  for (Size i = 0; i < model->argument_count; i++) uses += model->arguments[i].base >= 0;
  // A call may read past a step's own arguments.
  bound->arguments = calloc(model->argument_count + model->widest + IN_REGISTERS, sizeof(char *));
  bound->uses = calloc(uses + 1, sizeof(Use));
  if (!bound->arguments || !bound->uses) return 0;
  for (Size i = 0; i < model->argument_count; i++) {
    const Argument each = model->arguments[i];
    if (each.base >= 0) bound->uses[bound->use_count++] = (Use){i, each.base, each.offset};
    else if (each.base == NUMBER) bound->arguments[i] = (char *)each.offset;
    else bound->arguments[i] = (each.base == MEMORY ? memory : (char *)model->weights) + each.offset;
  }
  return 1;
}

static int allocate(Instance *self, Size count) {
  self->memory = aligned_zeros(self->models->memory_size);
  self->addresses = calloc(self->models->port_count + 1, sizeof(char *));
  self->bound = calloc(count, sizeof(Bound));
  if (!self->memory || !self->addresses || !self->bound) return 0;
  self->variant_count = count;
  for (Size i = 0; i < count; i++)
    if (!bind_arguments(self->models + i, self->memory, self->bound + i)) return 0;
  return 1;
}

static Instance *failure(int number) {
  *__errno_location() = number;
  return 0;
}

Instance *NAMED(create)(const Model *model, Size count, int threads) {
  if (threads < 0) return failure(EINVAL);
  if (!cpu_suits(model)) return failure(ENOTSUP);
  Instance *self = calloc(1, sizeof(Instance));
  if (!self) return failure(ENOMEM);
  self->models = model;
  pthread_mutex_init(&self->turn, 0);
  Size wanted = threads ? threads : usable_cores();
  if (wanted > model->most_threads) wanted = model->most_threads;
  if (!allocate(self, count) || (wanted > 1 && !start_helpers(self, wanted))) {
    NAMED(destroy)(self);
    return failure(ENOMEM);
  }
  // One system call maps all the weights. Where it fails, the first call faults them in.
  const Size lead = (Size)model->weights % PAGE;
  madvise((char *)model->weights - lead, lead + model->weight_size, MADV_POPULATE_READ);
  return self;
}

static int overlaps_an_output(const Model *model, char *const *given, Size input) {
  const Size start = (Size)given[input], end = start + model->ports[input].size;
  for (Size i = model->input_count; i < model->port_count; i++)
    if ((Size)given[i] < end && start < (Size)given[i] + model->ports[i].size) return 1;
  return 0;
}

static void run_steps(Instance *self, const Model *model, char *const *a) {
  Pool *pool = self->pool && self->process == getpid() ? self->pool : 0;
  if (pool) ADD(pool->is_calling, 1);
  for (const Step *step = model->steps; step < model->steps + model->step_count; a += step++->arguments) {
    if (pool && step->parts == WHOLE_POOL) {
      char *with_pool[model->widest];
      with_pool[0] = 0, with_pool[1] = (char *)pool;
      for (unsigned i = 0; i < step->arguments; i++) with_pool[2 + i] = a[i];
      model->call_wide(step->kernel, with_pool);
    } else if (pool && step->parts > 1) {
      for (unsigned i = 0; i < step->arguments; i++) pool->arguments[i] = a[i];
      pool->kernel = step->kernel;
      share(pool, step->parts);
    } else if (step->arguments <= IN_REGISTERS) {
      ((void (*)(char *, char *, char *, char *, char *, char *))step->kernel)(a[0], a[1], a[2], a[3], a[4], a[5]);
    } else {
      model->call_wide(step->kernel, a);
    }
  }
  if (pool) ADD(pool->is_calling, -1);
}

int NAMED(run)(Instance *self, Size variant, char *const *given) {
  if (!self) return NULL_POINTER;
  const Model *model = self->models + variant;
  const Bound *bound = self->bound + variant;
  for (Size i = 0; i < model->port_count; i++)
    if (!given[i] && model->ports[i].size) return NULL_POINTER;
  pthread_mutex_lock(&self->turn);
  for (Size i = 0; i < model->port_count; i++) {
    const Port port = model->ports[i];
    const int is_input = i < model->input_count;
    const int is_copied = port.size && ((Size)given[i] & (port.alignment - 1) || (is_input && overlaps_an_output(model, given, i)));
    self->addresses[i] = is_copied ? self->memory + port.place : given[i];
    if (is_copied && is_input) memcpy(self->addresses[i], given[i], port.size);
  }
  for (const Use *use = bound->uses; use < bound->uses + bound->use_count; use++)
    bound->arguments[use->argument] = self->addresses[use->port] + use->offset;
  run_steps(self, model, bound->arguments);
  for (Size i = model->input_count; i < model->port_count; i++)
    if (self->addresses[i] != given[i]) memcpy(given[i], self->addresses[i], model->ports[i].size);
  const int status = model->refusal_place < 0 ? 0 : *(int *)(self->memory + model->refusal_place);
  pthread_mutex_unlock(&self->turn);
  return status ? status + model->earlier_refusals : 0;
}

void NAMED(reset)(Instance *self) {
  if (!self) return;
  pthread_mutex_lock(&self->turn);
  memset(self->memory, 0, self->models->state_size);
  pthread_mutex_unlock(&self->turn);
}

void NAMED(destroy)(Instance *self) {
  if (!self) return;
  Pool *pool = self->pool;
  if (pool && self->process == getpid()) {
    ADD(pool->is_closed, 1);
    wake(pool, pool->has_work);
    for (long i = 0; i < self->helper_count; i++) pthread_join(self->helpers[i].thread, 0);
    pthread_cond_destroy(pool->has_work), pthread_cond_destroy(pool->is_done), pthread_mutex_destroy(pool->mutex);
  }
  pthread_mutex_destroy(&self->turn);
  for (Size i = 0; i < self->variant_count; i++) free(self->bound[i].uses), free(self->bound[i].arguments);
  free(pool), free(self->helpers), free(self->addresses), free(self->bound), free(self->memory), free(self);
}

char *NAMED(memory)(Instance *self) { return self->memory; }
