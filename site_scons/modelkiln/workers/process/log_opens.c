/* Preloaded into a job that runs a user's code, and into the programs that it starts, to log the files they open.
 *
 * Each record is a letter, a process id, a space, an absolute path and a zero byte. activity.py reads the log and
 * explains the letters. With no MODELKILN_OPEN_LOG in the environment, every call is passed on untouched.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static void record(char letter, int folder, const char *path) {
  const char *log = getenv("MODELKILN_OPEN_LOG");
  if (!log || !path) return;
  int saved = errno;
  char base[PATH_MAX] = "", line[2 * PATH_MAX];
  if (path[0] != '/') {
    char link[40] = "/proc/self/cwd";
    if (folder != AT_FDCWD) snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
    if (readlink(link, base, sizeof base - 1) < 0) path = "";
  }
  int size = snprintf(line, sizeof line, "%c%d %s/%s", letter, (int)getpid(), base, path + (path[0] == '/'));
  int file = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file >= 0) {
    if (size < (int)sizeof line) syscall(SYS_write, file, line, size + 1);
    syscall(SYS_close, file);
  }
  errno = saved;
}

/* MODELKILN_PUBLISHED has the real path of each published output, with a line break before and after. */
static int is_published(const char *path) {
  const char *published = getenv("MODELKILN_PUBLISHED");
  char real[PATH_MAX + 2] = "\n";
  return published && realpath(path, real + 1) && strstr(published, strcat(real, "\n"));
}

/* Log an open, and say whether it may go ahead. */
static int allow(int folder, const char *path, int flags) {
  if (!path || !getenv("MODELKILN_OPEN_LOG")) return 1;
  int writes = flags & (O_WRONLY | O_TRUNC | O_EXCL);
  if (writes && (folder == AT_FDCWD || path[0] == '/') && is_published(path)) {
    record('x', folder, path);
    errno = EROFS;
    return 0;
  }
  record(writes ? 'w' : flags & O_RDWR ? 'u' : 'r', folder, path);
  return 1;
}

static int flags_of(const char *mode) {
  return mode[0] != 'r' ? O_WRONLY : strchr(mode, '+') ? O_RDWR : O_RDONLY;
}

#define READ_MODE                                                                        \
  va_list rest;                                                                          \
  va_start(rest, flags);                                                                 \
  int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0; \
  va_end(rest)

/* libc has each function twice, the second with "64" in its name. Those with "_2" are what fortified code calls. */
#define WRAP(bits)                                                                   \
  int open##bits(const char *path, int flags, ...) {                                 \
    READ_MODE;                                                                       \
    return allow(AT_FDCWD, path, flags) ? NEXT(open##bits)(path, flags, mode) : -1;  \
  }                                                                                  \
  int openat##bits(int folder, const char *path, int flags, ...) {                   \
    READ_MODE;                                                                       \
    return allow(folder, path, flags) ? NEXT(openat##bits)(folder, path, flags, mode) : -1; \
  }                                                                                  \
  int __open##bits##_2(const char *path, int flags) { return open##bits(path, flags); } \
  int __openat##bits##_2(int folder, const char *path, int flags) { return openat##bits(folder, path, flags); } \
  int creat##bits(const char *path, mode_t mode) { return open##bits(path, O_CREAT | O_WRONLY | O_TRUNC, mode); } \
  FILE *fopen##bits(const char *path, const char *mode) {                            \
    return allow(AT_FDCWD, path, flags_of(mode)) ? NEXT(fopen##bits)(path, mode) : NULL; \
  }                                                                                  \
  FILE *freopen##bits(const char *path, const char *mode, FILE *file) {              \
    return allow(AT_FDCWD, path, flags_of(mode)) ? NEXT(freopen##bits)(path, mode, file) : NULL; \
  }

WRAP()
WRAP(64)

DIR *opendir(const char *path) {
  record('l', AT_FDCWD, path);
  return NEXT(opendir)(path);
}

DIR *fdopendir(int folder) {
  record('l', folder, ".");
  return NEXT(fdopendir)(folder);
}

__attribute__((constructor)) static void record_this_program(void) {
  record('e', AT_FDCWD, (const char *)getauxval(AT_EXECFN));
}

int rename(const char *from, const char *to) {
  return allow(AT_FDCWD, to, O_WRONLY) ? NEXT(rename)(from, to) : -1;
}

int renameat(int from_folder, const char *from, int folder, const char *to) {
  return allow(folder, to, O_WRONLY) ? NEXT(renameat)(from_folder, from, folder, to) : -1;
}

int renameat2(int from_folder, const char *from, int folder, const char *to, unsigned flags) {
  return allow(folder, to, O_WRONLY) ? NEXT(renameat2)(from_folder, from, folder, to, flags) : -1;
}
