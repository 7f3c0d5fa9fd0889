/* The card that all three stubs describe. __init__.py lists the variables. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MIB (1LL << 20)
#define SUCCESS 0
/* Defines a function whose first argument receives a new handle. */
#define GIVES_HANDLE(function) \
  int function(void **handle) { *handle = new_handle(); return SUCCESS; }
/* Defines a function that counts as the launch of one kernel. */
#define IS_A_KERNEL(function) \
  int function(void) { return count_kernel(); }

typedef struct {
  int count, major, minor;
  long long bytes;
  char name[96];
} Card;

static Card card(void) {
  Card found = {0};
  const char *text = getenv("NULL_GPU");
  if (text) sscanf(text, "%d;%95[^;];%lld;%d;%d", &found.count, found.name, &found.bytes, &found.major, &found.minor);
  found.bytes *= MIB;
  return found;
}

static int setting(const char *variable, int otherwise) {
  const char *text = getenv(variable);
  return text ? atoi(text) : otherwise;
}

static int shared_bytes_per_block(void) { return card().major == 9 ? 232448 : 101376; }

static void *untouched_pages(size_t bytes) {
  return mmap(0, bytes ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void *new_handle(void) {
  static long last = 0x1000;
  return (void *)__sync_add_and_fetch(&last, 16);
}
