// A libcuda.so.1 that runs nothing. It counts launches, and reports each to a callback.
// It poses as two H100s, or with HOLLOW_CC=80 as cards of another compute capability.
#include <stdint.h>
#include <stdlib.h>

// The first fields of CUlaunchConfig.
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
} LaunchConfig;

enum { SUCCESS = 0, DEVICES = 2, VERSION = 13000 };

// Python reads and sets these through ctypes.
void (*report_launch)(const LaunchConfig *config, uintptr_t function, void **arguments);
long hollow_triton_launches, hollow_last_stream;
int pointer_queries;

// ---- launches ----

int cuLaunchKernelEx(const LaunchConfig *config, uintptr_t function, void **arguments, void **extra) {
  hollow_last_stream = (long)config->stream;
  __sync_add_and_fetch(&hollow_triton_launches, 1);
  if (report_launch) report_launch(config, function, arguments);
  return SUCCESS;
}

int cuLaunchKernel(uintptr_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
                   void **extra) {
  LaunchConfig config = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, arguments, extra);
}

int cuModuleGetFunction(uintptr_t *function, void *module, const char *name) {
  static uintptr_t loaded;
  *function = __sync_add_and_fetch(&loaded, 1);
  return SUCCESS;
}

int cuFuncGetAttribute(int *answer, int attribute, void *function) {
  enum { MAX_THREADS = 0, REGISTERS = 4 };
  *answer = attribute == MAX_THREADS ? 1024 : attribute == REGISTERS ? 32 : 0;
  return SUCCESS;
}

int cuPointerGetAttribute(uint64_t *answer, int attribute, uint64_t pointer) {
  pointer_queries++;
  *answer = pointer;
  return SUCCESS;
}

// ---- the card ----

// From CUdevice_attribute. The runtime's cudaDeviceAttr has the same numbers.
enum {
  MAX_THREADS_PER_BLOCK = 1,
  MAX_BLOCK_X = 2,
  MAX_BLOCK_Y = 3,
  MAX_BLOCK_Z = 4,
  MAX_GRID_X = 5,
  MAX_GRID_Y = 6,
  MAX_GRID_Z = 7,
  SHARED_BYTES_PER_BLOCK = 8,
  WARP_SIZE = 10,
  REGISTERS_PER_BLOCK = 12,
  MULTIPROCESSORS = 16,
  MEMORY_BUS_WIDTH = 37,
  L2_BYTES = 38,
  THREADS_PER_MULTIPROCESSOR = 39,
  CAPABILITY_MAJOR = 75,
  CAPABILITY_MINOR = 76,
  SHARED_BYTES_PER_MULTIPROCESSOR = 81,
  REGISTERS_PER_MULTIPROCESSOR = 82,
  SHARED_BYTES_OPT_IN = 97,
  BLOCKS_PER_MULTIPROCESSOR = 106,
};

static int capability(void) {
  const char *chosen = getenv("HOLLOW_CC");
  return chosen ? atoi(chosen) : 90;
}

static int most_shared_kib(void) {
  switch (capability()) {
    case 75: return 64;
    case 80: return 163;
    case 86:
    case 89: return 99;
    default: return 227;
  }
}

int stand_in_attribute(int attribute) {
  switch (attribute) {
    case MAX_THREADS_PER_BLOCK:
    case MAX_BLOCK_X:
    case MAX_BLOCK_Y: return 1024;
    case MAX_BLOCK_Z: return 64;
    case MAX_GRID_X: return INT32_MAX;
    case MAX_GRID_Y:
    case MAX_GRID_Z: return 65535;
    case SHARED_BYTES_PER_BLOCK: return 48 << 10;
    case SHARED_BYTES_OPT_IN: return most_shared_kib() << 10;
    case SHARED_BYTES_PER_MULTIPROCESSOR: return (most_shared_kib() + 1) << 10;
    case WARP_SIZE: return 32;
    case REGISTERS_PER_BLOCK:
    case REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case MULTIPROCESSORS: return 132;
    case MEMORY_BUS_WIDTH: return 5120;
    case L2_BYTES: return 50 << 20;
    case THREADS_PER_MULTIPROCESSOR: return 2048;
    case BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CAPABILITY_MAJOR: return capability() / 10;
    case CAPABILITY_MINOR: return capability() % 10;
    default: return 1;  // most others ask whether a feature exists
  }
}

int cuDeviceGetAttribute(int *answer, int attribute, int device) {
  *answer = stand_in_attribute(attribute);
  return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return SUCCESS;
}

// ---- calls with one fixed answer, or none ----

int cuGetErrorString(int error, const char **text) {
  *text = "stand-in driver";
  return SUCCESS;
}

#define ANSWERS(name, type, value) \
  int name(type *answer) {         \
    *answer = value;               \
    return SUCCESS;                \
  }
#define GIVES_HANDLE(name) ANSWERS(name, uintptr_t, 0x42)
#define SUCCEEDS(name) \
  int name() { return SUCCESS; }

ANSWERS(cuCtxGetDevice, int, 0)
ANSWERS(cuDeviceGetCount, int, DEVICES)
ANSWERS(cuDriverGetVersion, int, VERSION)
GIVES_HANDLE(cuCtxGetCurrent)
GIVES_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_HANDLE(cuModuleLoad)
GIVES_HANDLE(cuModuleLoadData)
GIVES_HANDLE(cuModuleLoadDataEx)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
