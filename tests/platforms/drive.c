// Preloaded, this makes everything below DRIVE_ROOT behave like a mounted cloud drive: no links, no modes,
// and locks that fail or are granted to everybody, as DRIVE_LOCKS says. DRIVE_HOST names the machine.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int fail(int number) {
  errno = number;
  return -1;
}

static int is_below_root(const char *path) {
  const char *root = getenv("DRIVE_ROOT");
  return root && strncmp(path, root, strlen(root)) == 0;
}

static int is_on_drive(const char *path) {
  char folder[PATH_MAX];
  if (path[0] == '/') return is_below_root(path);
  return getcwd(folder, sizeof folder) && is_below_root(folder);
}

static int is_open_on_drive(int descriptor) {
  char name[64], path[PATH_MAX] = {0};
  snprintf(name, sizeof name, "/proc/self/fd/%d", descriptor);
  return readlink(name, path, sizeof path - 1) > 0 && is_below_root(path);
}

static int pretend_to_lock(void) {
  return strcmp(getenv("DRIVE_LOCKS"), "fail") == 0 ? fail(ENOSYS) : 0;
}

int link(const char *old, const char *new) {
  return is_on_drive(new) ? fail(EPERM) : REAL(link)(old, new);
}

int linkat(int from, const char *old, int to, const char *new, int flags) {
  return is_on_drive(new) ? fail(EPERM) : REAL(linkat)(from, old, to, new, flags);
}

int symlink(const char *target, const char *path) {
  return is_on_drive(path) ? fail(EOPNOTSUPP) : REAL(symlink)(target, path);
}

int chmod(const char *path, mode_t mode) {
  return is_on_drive(path) ? 0 : REAL(chmod)(path, mode);
}

int flock(int descriptor, int operation) {
  return is_open_on_drive(descriptor) ? pretend_to_lock() : REAL(flock)(descriptor, operation);
}

int fcntl64(int descriptor, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void *argument = va_arg(rest, void *);
  va_end(rest);
  int is_lock = command == F_SETLK || command == F_SETLKW || command == F_GETLK;
  if (!is_lock || !is_open_on_drive(descriptor)) return REAL(fcntl64)(descriptor, command, argument);
  if (command == F_GETLK) ((struct flock *)argument)->l_type = F_UNLCK;
  return pretend_to_lock();
}

int fcntl(int descriptor, int command, ...) __attribute__((alias("fcntl64")));

int gethostname(char *name, size_t length) {
  const char *host = getenv("DRIVE_HOST");
  if (!host) return REAL(gethostname)(name, length);
  snprintf(name, length, "%s", host);
  return 0;
}
