// Preloaded, this gives each pty the modem lines of a CDC-ACM port that has no break. It appends their levels to the
// file that MODEM_LOG names, one line for each opening or change. While the file MODEM_BROKEN exists, changes fail.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define PTY_MAJOR 136

static int is_pty(int fd) {
  struct stat file;
  return fstat(fd, &file) == 0 && S_ISCHR(file.st_mode) && major(file.st_rdev) == PTY_MAJOR;
}

static int open_log(void) {
  return syscall(SYS_openat, AT_FDCWD, getenv("MODEM_LOG"), O_RDWR | O_APPEND | O_CREAT, 0666);
}

// A line is a letter for the cause, then DTR and RTS: "o11" for an opening, "s01" for a change.
static void note(char cause, int bits) {
  int log = open_log();
  dprintf(log, "%c%d%d\n", cause, !!(bits & TIOCM_DTR), !!(bits & TIOCM_RTS));
  close(log);
}

static int levels(void) {
  char line[4] = "";
  int log = open_log();
  pread(log, line, 4, lseek(log, -4, SEEK_END));
  close(log);
  return (line[1] == '1' ? TIOCM_DTR : 0) | (line[2] == '1' ? TIOCM_RTS : 0);
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int fd = syscall(SYS_openat, AT_FDCWD, path, flags, va_arg(rest, int));
  if (fd >= 0 && !(flags & O_PATH) && is_pty(fd)) note('o', TIOCM_DTR | TIOCM_RTS);
  return fd;
}

int ioctl(int fd, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  int *bits = va_arg(rest, int *);
  int sets = request == TIOCMSET || request == TIOCMBIS || request == TIOCMBIC;
  int breaks = request == TIOCSBRK || request == TIOCCBRK;
  if (!(sets || breaks || request == TIOCMGET) || !is_pty(fd)) return syscall(SYS_ioctl, fd, request, bits);
  if (breaks || (sets && access(getenv("MODEM_BROKEN"), F_OK) == 0)) {
    errno = breaks ? EOPNOTSUPP : EIO;
    return -1;
  }
  if (request == TIOCMGET) *bits = levels();
  else note('s', request == TIOCMSET ? *bits : request == TIOCMBIS ? levels() | *bits : levels() & ~*bits);
  return 0;
}
