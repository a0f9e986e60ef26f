// Stands in for libcuda.so.1 under Triton's launcher. It runs nothing, and keeps a copy of the last launch.
#include <stdint.h>
#include <string.h>

enum { kSuccess, kConfigurationBytes = 40, kMostThreadsAttribute = 0 };

// The test sets the size of each parameter, ending with a zero, since the driver reads those from the binary.
int parameter_sizes[256];
char last_launch[4096];

// The configuration starts with the grid, the block, the shared memory and the stream.
int cuLaunchKernelEx(const char* configuration, void* function, void** parameters, void** extra) {
  memcpy(last_launch, configuration, kConfigurationBytes);
  memset(last_launch + 28, 0, 4);  // padding before the stream
  char* next = (char*)memcpy(last_launch + kConfigurationBytes, &function, sizeof function) + sizeof function;
  for (int i = 0; parameter_sizes[i]; next += parameter_sizes[i++])
    memcpy(next, parameters[i], parameter_sizes[i]);
  return kSuccess;
}

#define ANSWERS(name, Type, value, ...) \
  int name(Type* answer, ##__VA_ARGS__) { return *answer = (value), kSuccess; }

static uintptr_t modules;
ANSWERS(cuModuleLoadData, uintptr_t, ++modules, void* binary)
ANSWERS(cuModuleGetFunction, uintptr_t, module, uintptr_t module)
ANSWERS(cuPointerGetAttribute, uintptr_t, address, int attribute, uintptr_t address)
ANSWERS(cuFuncGetAttribute, int, attribute == kMostThreadsAttribute ? 1024 : 0, int attribute)
ANSWERS(cuDeviceGetAttribute, int, 227 * 1024)  // only the shared memory is read
ANSWERS(cuDriverGetVersion, int, 13000)
ANSWERS(cuCtxGetCurrent, uintptr_t, 1)
ANSWERS(cuCtxGetDevice, int, 0)
ANSWERS(cuDeviceGet, int, 0)

#define SUCCEEDS(name) \
  int name(void) { return kSuccess; }

SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
