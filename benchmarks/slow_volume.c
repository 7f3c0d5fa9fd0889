// A folder as a read-only FUSE mount that behaves like a network volume: each read waits, and all share one link.
// Usage: slow_volume FOLDER BYTES_PER_S LATENCY_S KEEPS_CACHE MOUNT

#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static int folder, keeps_cache;
static double bytes_per_s, latency_s, link_free_at_s;
static pthread_mutex_t link_lock = PTHREAD_MUTEX_INITIALIZER;

static const char *relative(const char *path) { return path[1] ? path + 1 : "."; }

static void wait_for_transfer(size_t bytes) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  double now_s = now.tv_sec + now.tv_nsec / 1e9;
  pthread_mutex_lock(&link_lock);
  double done_s = link_free_at_s = fmax(link_free_at_s, now_s + latency_s) + bytes / bytes_per_s;
  pthread_mutex_unlock(&link_lock);
  usleep((done_s - now_s) * 1e6);
}

static int describe(const char *path, struct stat *status, struct fuse_file_info *file) {
  return fstatat(folder, relative(path), status, 0) ? -errno : 0;
}

static int list(const char *path, void *names, fuse_fill_dir_t add, off_t offset, struct fuse_file_info *file,
                enum fuse_readdir_flags flags) {
  DIR *entries = fdopendir(openat(folder, relative(path), O_RDONLY));
  if (!entries) return -errno;
  for (struct dirent *entry; (entry = readdir(entries));) add(names, entry->d_name, NULL, 0, 0);
  return closedir(entries);
}

static int open_file(const char *path, struct fuse_file_info *file) {
  int fd = openat(folder, relative(path), O_RDONLY);
  file->fh = fd;
  file->keep_cache = keeps_cache;  // otherwise the kernel drops the file's pages now
  return fd < 0 ? -errno : 0;
}

// Some virtual machines take idle pages out of the page cache within seconds. Those must not cost a second transfer.
static size_t new_bytes(int fd, off_t offset, size_t size) {
  static unsigned char was_read[1 << 28];  // by a hash of the file and the page
  struct stat status;
  fstat(fd, &status);
  size_t bytes = 0;
  for (off_t at = offset; at < offset + size; at += 4096) {
    unsigned char *mark = &was_read[(status.st_ino * 2654435761u + at / 4096) % sizeof was_read];
    bytes += *mark ? 0 : fmin(4096, offset + size - at);
    *mark = keeps_cache;
  }
  return bytes;
}

static int read_file(const char *path, char *buffer, size_t size, off_t offset, struct fuse_file_info *file) {
  ssize_t bytes = pread(file->fh, buffer, size, offset);
  if (bytes < 0) return -errno;
  size_t transferred = new_bytes(file->fh, offset, bytes);
  if (transferred) wait_for_transfer(transferred);
  return bytes;
}

static int close_file(const char *path, struct fuse_file_info *file) { return close(file->fh); }

static void *configure(struct fuse_conn_info *connection, struct fuse_config *config) {
  connection->max_background = connection->congestion_threshold = 64;  // as many requests at once as a disk takes
  return NULL;
}

int main(int count, char **arguments) {
  if (count != 6) return 2;
  folder = open(arguments[1], O_RDONLY);
  bytes_per_s = atof(arguments[2]);
  latency_s = atof(arguments[3]);
  keeps_cache = atoi(arguments[4]);
  struct fuse_operations operations = {
      .init = configure, .getattr = describe, .readdir = list, .open = open_file, .read = read_file, .release = close_file};
  char *options[] = {arguments[0], "-f", "-o", "ro,max_threads=32,max_idle_threads=32,entry_timeout=600,attr_timeout=600,negative_timeout=600",
                     arguments[5]};
  return fuse_main(5, options, &operations, NULL);
}
