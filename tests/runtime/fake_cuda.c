// A CUDA driver that runs nothing and records the last launch.
#include <stdint.h>

struct {
  uint64_t count, function, grid[3], threads, shared_bytes, stream, context, attribute, words[64];
  uint64_t map_flags;  // the second word of the first argument, if that is a tensor map
} last;
int word_count, launch_error, load_error, driver_version = 13000;
void* stream;

static _Thread_local void* current;
static _Thread_local void* pushed_over;

int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = (void*)(0xC0 + (intptr_t)device), 0; }
int cuCtxGetCurrent(void** context) { return *context = current, 0; }
// A context's last hex digit is its device. 0xC0 and 0xC1 are primary contexts.
int cuCtxGetDevice(int* device) { return *device = (intptr_t)current & 0xF, 0; }
int cuCtxSetCurrent(void* context) { return current = context, 0; }
int cuCtxPushCurrent_v2(void* context) { return pushed_over = current, current = context, 0; }
int cuCtxPopCurrent_v2(void** context) { return *context = current, current = pushed_over, 0; }
int cuModuleLoadData(void** module, const char* image) {
  return *module = 0, current && image[1] == 'E' ? load_error : 200;
}
int cuModuleGetFunction(void** function, void* module, const char* name) { return *function = (void*)0xF0, 0; }
int cuGetErrorString(int error, const char** text) { return *text = "the fake driver refused", 0; }
int aoti_torch_get_current_cuda_stream(int32_t device, void** result) { return *result = stream, 0; }

int cuFuncSetAttribute(void* function, int attribute, int value) { return 0; }

// Each call's arguments. The map's first word is the address, so that a launch shows which map went where.
struct {
  uint64_t dtype, rank, address, shape[3], strides[2], box[3], swizzle;
} maps[8];
int map_count;

int cuTensorMapEncodeTiled(uint64_t* map, int dtype, unsigned rank, uint64_t address, const uint64_t* shape,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  maps[map_count++ % 8] = (typeof(maps[0])){
      dtype, rank, address, {shape[0], shape[1], shape[2]}, {strides[0], strides[1]}, {box[0], box[1], box[2]}, swizzle};
  map[1] = -1;
  return *map = address, (uintptr_t)map % 64;
}

int cuDriverGetVersion(int* version) { return *version = driver_version, 0; }

struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  int* attributes;
  unsigned attribute_count;
};

int cuLaunchKernelEx(const struct Config* config, void* function, void** arguments, void** extra) {
  last.count++;
  last.function = (uintptr_t)function;
  for (int i = 0; i < 3; ++i) last.grid[i] = config->grid[i];
  last.threads = config->block[0] * config->block[1] * config->block[2];
  last.shared_bytes = config->shared_bytes;
  last.stream = (uintptr_t)config->stream;
  last.attribute = config->attribute_count ? config->attributes[0] : 0;
  last.context = (uintptr_t)current;
  for (int i = 0; i < word_count; ++i) last.words[i] = *(uint64_t*)arguments[i];
  last.map_flags = (uintptr_t)arguments[0] % 64 == 0 && map_count ? ((uint64_t*)arguments[0])[1] : 0;
  return launch_error;
}
