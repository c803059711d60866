// A CUDA runtime that runs no kernel, on top of stand_in_driver.c. `hollow` makes every call that is not here succeed.
// Device memory is host memory. Capture is book-kept, and a wait during capture fails as on a GPU.
// A function declares only the leading parameters that it uses.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"

int stand_in_attribute(int attribute);
int cuDeviceGetCount(int *count);
int cuDriverGetVersion(int *version);

// Python reads these through ctypes. `hollow_launches` counts PyTorch's own kernels.
long hollow_waits, hollow_stream_waits, hollow_launches, hollow_graph_launches, hollow_captures;

#define COUNT(counter) __sync_add_and_fetch(&counter, 1)

static const size_t MEMORY_BYTES = 80ull << 30;

static void *new_handle(void) {
  static uintptr_t last = 0x1000;
  return (void *)__sync_add_and_fetch(&last, 16);
}

#define GIVES_HANDLE(name)  \
  int name(void **handle) { \
    *handle = new_handle(); \
    return cudaSuccess;     \
  }

// ---- errors ----

static __thread int last_error;

static int fail(int error) { return last_error = error; }

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorName(int error) { return "hollowError"; }

const char *cudaGetErrorString(int error) {
  switch (error) {
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorMemoryAllocation: return "out of memory";
    default: return "hollow runtime error";
  }
}

// ---- devices ----

static __thread int current_device;

int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }

int cudaGetDevice(int *device) {
  *device = current_device;
  return cudaSuccess;
}

int cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int *answer, int attribute) {
  *answer = stand_in_attribute(attribute);
  return cudaSuccess;
}

#define ATTRIBUTE(name) stand_in_attribute(cudaDevAttr##name)

int cudaGetDeviceProperties(struct cudaDeviceProp *card) {
  *card = (struct cudaDeviceProp){
      .name = "Hollow H100",
      .major = ATTRIBUTE(ComputeCapabilityMajor),
      .minor = ATTRIBUTE(ComputeCapabilityMinor),
      .multiProcessorCount = ATTRIBUTE(MultiProcessorCount),
      .warpSize = ATTRIBUTE(WarpSize),
      .maxThreadsPerBlock = ATTRIBUTE(MaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = ATTRIBUTE(MaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = ATTRIBUTE(MaxBlocksPerMultiprocessor),
      .maxThreadsDim = {ATTRIBUTE(MaxBlockDimX), ATTRIBUTE(MaxBlockDimY), ATTRIBUTE(MaxBlockDimZ)},
      .maxGridSize = {ATTRIBUTE(MaxGridDimX), ATTRIBUTE(MaxGridDimY), ATTRIBUTE(MaxGridDimZ)},
      .regsPerBlock = ATTRIBUTE(MaxRegistersPerBlock),
      .regsPerMultiprocessor = ATTRIBUTE(MaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = ATTRIBUTE(MaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = ATTRIBUTE(MaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = ATTRIBUTE(MaxSharedMemoryPerMultiprocessor),
      .totalGlobalMem = MEMORY_BYTES,
      .l2CacheSize = ATTRIBUTE(L2CacheSize),
      .memoryBusWidth = ATTRIBUTE(GlobalMemoryBusWidth),
      .unifiedAddressing = 1,
  };
  return cudaSuccess;
}

static int succeed(void) { return cudaSuccess; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     enum cudaDriverEntryPointQueryResult *status) {
  void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  *function = found ? found : (void *)succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- memory ----

typedef struct Allocation {
  char *start;
  size_t bytes;
  enum cudaMemoryType type;
  struct Allocation *next;
} Allocation;

static Allocation *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

// Pages that nothing touches cost nothing, so tensors may have a GPU's sizes.
static int allocate(void **pointer, size_t bytes, enum cudaMemoryType type) {
  bytes = bytes ? bytes : 1;
  if (bytes > MEMORY_BYTES) return fail(cudaErrorMemoryAllocation);
  char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  Allocation *made = malloc(sizeof *made);
  pthread_mutex_lock(&allocations_lock);
  *made = (Allocation){start, bytes, type, allocations};
  allocations = made;
  pthread_mutex_unlock(&allocations_lock);
  *pointer = start;
  return cudaSuccess;
}

// The link to the allocation that holds an address, or the empty one at the end. The caller has the lock.
static Allocation **link_to(const char *address) {
  Allocation **link = &allocations;
  while (*link && (address < (*link)->start || address >= (*link)->start + (*link)->bytes)) link = &(*link)->next;
  return link;
}

int cudaMalloc(void **pointer, size_t bytes) { return allocate(pointer, bytes, cudaMemoryTypeDevice); }
int cudaHostAlloc(void **pointer, size_t bytes) { return allocate(pointer, bytes, cudaMemoryTypeHost); }

int cudaFree(void *pointer) {
  pthread_mutex_lock(&allocations_lock);
  Allocation **link = link_to(pointer), *freed = *link;
  if (freed) {
    *link = freed->next;
    munmap(freed->start, freed->bytes);
    free(freed);
  }
  pthread_mutex_unlock(&allocations_lock);
  return cudaSuccess;
}

int cudaFreeHost(void *pointer) { return cudaFree(pointer); }

int cudaPointerGetAttributes(struct cudaPointerAttributes *answer, void *pointer) {
  memset(answer, 0, sizeof *answer);
  pthread_mutex_lock(&allocations_lock);
  const Allocation *holder = *link_to(pointer);
  if (holder) {
    answer->type = holder->type;
    answer->devicePointer = pointer;
  }
  pthread_mutex_unlock(&allocations_lock);
  return cudaSuccess;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = *total_bytes = MEMORY_BYTES;
  return cudaSuccess;
}

// Small copies are real, so that `.cuda()` and `.item()` carry values. A large one would touch its pages.
// With HOLLOW_ZEROS set, nothing reaches the device: a count that no kernel wrote is then 0, and not some old value.
int cudaMemcpyAsync(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
  int is_dropped = bytes >= 4 << 20 || (kind == cudaMemcpyHostToDevice && getenv("HOLLOW_ZEROS"));
  if (!is_dropped) memmove(target, source, bytes);
  return cudaSuccess;
}

int cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, bytes, kind);
}

// ---- streams, events and graphs ----

static struct {
  int active;
  void *stream;
  unsigned long long id;
} capture;

static int is_capturing(void *stream) { return capture.active && stream == capture.stream; }

GIVES_HANDLE(cudaStreamCreate)
GIVES_HANDLE(cudaStreamCreateWithFlags)
GIVES_HANDLE(cudaStreamCreateWithPriority)
GIVES_HANDLE(cudaEventCreate)
GIVES_HANDLE(cudaEventCreateWithFlags)
GIVES_HANDLE(cudaGraphInstantiate)
GIVES_HANDLE(cudaGraphInstantiateWithFlags)
GIVES_HANDLE(cudaUserObjectCreate)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 1;  // callers divide by it
  return cudaSuccess;
}

int cudaStreamSynchronize(void *stream) {
  COUNT(hollow_stream_waits);
  return is_capturing(stream) ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

int cudaDeviceSynchronize(void) {
  COUNT(hollow_waits);
  return capture.active ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

int cudaStreamBeginCapture(void *stream) {
  capture.active = 1;
  capture.stream = stream;
  capture.id = COUNT(hollow_captures);
  return cudaSuccess;
}

int cudaStreamEndCapture(void *stream, void **graph) {
  capture.active = 0;
  *graph = new_handle();
  return cudaSuccess;
}

int cudaStreamIsCapturing(void *stream, enum cudaStreamCaptureStatus *status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void *stream, enum cudaStreamCaptureStatus *status, unsigned long long *id, void **graph,
                             void **dependencies, void **edges, size_t *dependency_count) {
  if (id) *id = capture.id;
  if (graph) *graph = &capture;
  if (dependencies) *dependencies = NULL;
  if (edges) *edges = NULL;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) {
  *count = 1;  // PyTorch warns of an empty graph
  return cudaSuccess;
}

int cudaGraphLaunch(void) {
  COUNT(hollow_graph_launches);
  return cudaSuccess;
}

// ---- PyTorch's own kernels ----

GIVES_HANDLE(__cudaGetKernel)
GIVES_HANDLE(cublasCreate_v2)
GIVES_HANDLE(cublasLtCreate)

void *__cudaRegisterFatBinary(void) {
  static void *handle;
  return &handle;
}

static int count_launch(void) {
  COUNT(hollow_launches);
  return cudaSuccess;
}

int cudaLaunchKernel(void) { return count_launch(); }
int cudaLaunchKernelExC(void) { return count_launch(); }
int __cudaLaunchKernel(void) { return count_launch(); }

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
  *blocks = 4;
  return cudaSuccess;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *kernel) {
  int capability = 10 * ATTRIBUTE(ComputeCapabilityMajor) + ATTRIBUTE(ComputeCapabilityMinor);
  *kernel = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = ATTRIBUTE(MaxThreadsPerBlock),
      .numRegs = 32,
      .ptxVersion = capability,
      .binaryVersion = capability,
  };
  return cudaSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
  *found = 1;
  return cudaSuccess;
}
