// A folder as a FUSE mount with no locks, no hard links and no size, as a volume on an object store is.
// Usage: bare_volume FOLDER CAN_RENAME CAN_SYMLINK MOUNT

#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct fuse_file_info *File;

static const char *relative(const char *path) { return path[1] ? path + 1 : "."; }
static int result(long value) { return value < 0 ? -errno : value; }

static int describe(const char *path, struct stat *status, File file) {
  return result(file ? fstat(file->fh, status) : lstat(relative(path), status));
}

static int list(const char *path, void *names, fuse_fill_dir_t add, off_t at, File file, enum fuse_readdir_flags flags) {
  DIR *entries = opendir(relative(path));
  if (!entries) return -errno;
  for (struct dirent *entry; (entry = readdir(entries));) add(names, entry->d_name, NULL, 0, 0);
  return closedir(entries);
}

static int create(const char *path, mode_t mode, File file) {
  int fd = file->fh = open(relative(path), file->flags, mode);
  return fd < 0 ? -errno : 0;
}

static int read_link(const char *path, char *target, size_t size) {
  ssize_t length = readlink(relative(path), target, size - 1);
  if (length < 0) return -errno;
  return target[length] = 0;
}

static int open_file(const char *path, File file) { return create(path, 0, file); }
static int get(const char *path, char *to, size_t size, off_t at, File file) { return result(pread(file->fh, to, size, at)); }
static int put(const char *path, const char *from, size_t size, off_t at, File file) { return result(pwrite(file->fh, from, size, at)); }
static int cut(const char *path, off_t size, File file) { return result(truncate(relative(path), size)); }
static int close_file(const char *path, File file) { return close(file->fh); }
static int make_folder(const char *path, mode_t mode) { return result(mkdir(relative(path), mode)); }
static int remove_folder(const char *path) { return result(rmdir(relative(path))); }
static int remove_file(const char *path) { return result(unlink(relative(path))); }
static int make_link(const char *target, const char *path) { return result(symlink(target, relative(path))); }
static int move(const char *from, const char *to, unsigned flags) { return result(rename(relative(from), relative(to))); }
static int refuse_lock(const char *path, File file, int operation) { return -ENOLCK; }

static void *begin(struct fuse_conn_info *connection, struct fuse_config *config) {
  config->hard_remove = 1;  // libfuse would otherwise rename an open file that is deleted
  return NULL;
}

int main(int count, char **arguments) {
  if (count != 5 || chdir(arguments[1])) return 2;
  struct fuse_operations operations = {
      .init = begin, .getattr = describe, .readdir = list, .create = create, .open = open_file, .read = get,
      .write = put, .truncate = cut, .release = close_file, .mkdir = make_folder, .rmdir = remove_folder,
      .unlink = remove_file, .readlink = read_link, .flock = refuse_lock,
      .rename = atoi(arguments[2]) ? move : NULL, .symlink = atoi(arguments[3]) ? make_link : NULL};
  struct fuse_args options = FUSE_ARGS_INIT(1, arguments);
  struct fuse *fuse = fuse_new(&options, &operations, sizeof operations, NULL);
  if (!fuse || fuse_mount(fuse, arguments[4])) return 1;
  fuse_set_signal_handlers(fuse_get_session(fuse));
  fuse_loop(fuse);
  fuse_unmount(fuse);
}
