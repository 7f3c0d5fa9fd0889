/* The driver, as torch and Triton use it. Like the real one, it is of no use in a fork of a process that began it. */
#include "card.h"
#include <dlfcn.h>

#define OUT_OF_MEMORY 2
#define NOT_INITIALIZED 3
#define NOT_SUPPORTED 801

static pid_t owner;
static int is_ready(void) { return owner == getpid() || (owner && setting("NULL_GPU_ALLOWS_FORKS", 0)); }
static int status(void) { return is_ready() ? SUCCESS : NOT_INITIALIZED; }

int cuInit(unsigned flags) {
  if (!owner) owner = getpid();
  return status();
}

int cuDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }
int cuGetErrorString(int error, const char **text) { *text = "an error of the null GPU"; return SUCCESS; }
int cuGetErrorName(int error, const char **text) { *text = "CUDA_ERROR_NULL_GPU"; return SUCCESS; }

static int unsupported(void) { return NOT_SUPPORTED; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
  Dl_info here;
  char newer_name[128];
  dladdr(unsupported, &here);
  void *library = dlopen(here.dli_fname, RTLD_NOLOAD | RTLD_LAZY);
  snprintf(newer_name, sizeof newer_name, "%s_v2", name);
  *function = dlsym(library, newer_name) ?: dlsym(library, name) ?: (void *)unsupported;
  if (found) *found = SUCCESS;
  return SUCCESS;
}

/* By the numbers of CUdevice_attribute. */
static int attribute_value(int attribute) {
  switch (attribute) {
    case 1: return 1024;                             /* threads per block */
    case 5: return INT32_MAX;                        /* grid, x */
    case 6: case 7: return 65535;                    /* grid, y and z */
    case 8: return 49152;                            /* shared memory per block */
    case 10: return 32;                              /* warp size */
    case 12: case 82: return 65536;                  /* registers */
    case 13: case 36: return 2000000;                /* clocks, kHz */
    case 16: return 128;                             /* multiprocessors */
    case 37: return 384;                             /* bus width */
    case 38: return 64 * MIB;                        /* L2 cache */
    case 39: return 1536;                            /* threads per multiprocessor */
    case 75: return card().major;
    case 76: return card().minor;
    case 81: return shared_bytes_per_block() + 1024; /* per multiprocessor */
    case 97: return shared_bytes_per_block();        /* on request */
    default: return 0;
  }
}

int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute_value(attribute); return status(); }
int cuDeviceGetCount(int *count) { *count = card().count; return status(); }
int cuDeviceGet(int *device, int index) { *device = index; return status(); }
int cuCtxGetCurrent(intptr_t *context) { *context = is_ready() ? 16 : 0; return status(); }
int cuCtxGetDevice(int *device) { *device = 0; return SUCCESS; }
int cuDevicePrimaryCtxRetain(intptr_t *context) { *context = 16; return SUCCESS; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = is_ready();
  return status();
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
  enum { THREADS_PER_BLOCK = 0, REGISTERS = 4 };
  *value = attribute == THREADS_PER_BLOCK ? 1024 : attribute == REGISTERS ? 32 : 0;
  return SUCCESS;
}

int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) {
  enum { DEVICE_POINTER = 3 };
  if (attribute == DEVICE_POINTER) *value = pointer;
  return SUCCESS;
}

/* Virtual memory, in which vLLM grows its KV cache from 0.35 on */

long long used_bytes;

int cuMemGetAllocationGranularity(size_t *bytes) { *bytes = 2 * MIB; return SUCCESS; }
int cuMemAddressReserve(void **start, size_t bytes) { *start = untouched_pages(bytes); return SUCCESS; }
int cuMemAddressFree(void *start, size_t bytes) { return munmap(start, bytes); }
int cuMemMap(void *start, size_t bytes) { used_bytes += bytes; return SUCCESS; }
int cuMemUnmap(void *start, size_t bytes) { used_bytes -= bytes; return SUCCESS; }

int cuMemCreate(void **handle, size_t bytes) {
  *handle = new_handle();
  return used_bytes + (long long)bytes > card().bytes ? OUT_OF_MEMORY : SUCCESS;
}

/* Launches. Those of a capture go into its graph, and count each time that the graph is launched. */

long null_gpu_kernels;           /* that the card would have run */
long null_gpu_kernels_in_graphs; /* of those */
long null_gpu_graphs;            /* that were launched */
long *graph_in_capture;          /* a graph is the count of its kernels */

int count_kernel(void) {
  __sync_add_and_fetch(graph_in_capture ?: &null_gpu_kernels, 1);
  return SUCCESS;
}

int count_graph(long *graph) {
  null_gpu_kernels += *graph;
  null_gpu_kernels_in_graphs += *graph;
  null_gpu_graphs++;
  return SUCCESS;
}

IS_A_KERNEL(cuLaunchKernel)
IS_A_KERNEL(cuLaunchKernelEx)
IS_A_KERNEL(cuLaunchCooperativeKernel)

GIVES_HANDLE(cuModuleLoad)
GIVES_HANDLE(cuModuleLoadData)
GIVES_HANDLE(cuModuleGetFunction)
