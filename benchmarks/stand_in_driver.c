// A libcuda.so.1 that runs nothing and reports each launch to a callback.
#include <stdint.h>

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
} LaunchConfig;  // the first fields of CUlaunchConfig

enum { MAX_THREADS_PER_BLOCK = 0, WARP_SIZE = 10, MAX_SHARED_MEMORY_OPT_IN = 97 };

void (*report_launch)(const LaunchConfig *config, uintptr_t function, void **arguments);
int pointer_queries;
static uintptr_t functions_loaded;

int cuLaunchKernelEx(const LaunchConfig *config, uintptr_t function, void **arguments, void **extra) {
  if (report_launch) report_launch(config, function, arguments);
  return 0;
}

int cuModuleGetFunction(uintptr_t *function, void *module, const char *name) {
  *function = ++functions_loaded;
  return 0;
}

int cuPointerGetAttribute(uint64_t *answer, int attribute, uint64_t pointer) {
  pointer_queries++;
  *answer = pointer;
  return 0;
}

int cuFuncGetAttribute(int *answer, int attribute, void *function) {
  *answer = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return 0;
}

int cuDeviceGetAttribute(int *answer, int attribute, int device) {
  *answer = attribute == MAX_SHARED_MEMORY_OPT_IN ? 227 * 1024 : attribute == WARP_SIZE ? 32 : 1;
  return 0;
}

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuGetErrorString(int error, const char **text) {
  *text = "stand-in driver";
  return 0;
}

#define GIVES_HANDLE(name)  \
  int name(void **handle) { \
    *handle = handle;       \
    return 0;               \
  }
#define SUCCEEDS(name) \
  int name() { return 0; }

GIVES_HANDLE(cuCtxGetCurrent)
GIVES_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_HANDLE(cuModuleLoadData)
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
