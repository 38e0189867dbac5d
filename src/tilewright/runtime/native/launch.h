// The two ways to start a kernel, given its arguments as 64-bit words.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/SmallVector.h>
#include <pybind11/pybind11.h>

#include <array>
#include <cstdint>
#include <span>

#include "tensor_map.h"

namespace tilewright {

namespace py = pybind11;

using Grid = std::array<uint32_t, 3>;

// Held while Tilewright's own Python runs. The operators that it calls go straight to PyTorch.
class Callback {
 public:
  Callback() { ++depth_; }
  ~Callback() { --depth_; }
  static bool active() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
  py::gil_scoped_acquire gil_;
};

class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual void launch(Grid grid, std::span<uint64_t> words, c10::DeviceIndex device) const = 0;
};

// Triton's own launcher or its interpreter, behind a Python callable.
class PythonLauncher final : public Launcher {
 public:
  explicit PythonLauncher(py::object callable) : callable_(callable.release()) {}

  // The last plan that uses it may be destroyed on a thread that does not hold the GIL.
  ~PythonLauncher() override {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    callable_.dec_ref();
  }

  void launch(Grid grid, std::span<uint64_t> words, c10::DeviceIndex) const override {
    Callback callback;
    callable_(py::make_tuple(grid[0], grid[1], grid[2]),
              py::bytes(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint64_t)));
  }

 private:
  py::handle callable_;
};

// The driver's CUlaunchAttribute for programmatic dependent launch, and its CUlaunchConfig.
struct DependentLaunch {
  int id = 6;
  alignas(8) int value[16] = {1};
};

struct LaunchConfig {
  Grid grid;
  Grid block;
  unsigned shared_bytes;
  void* stream;
  DependentLaunch* attributes;
  unsigned attribute_count;
};

// Entry points that Python looks up by name, so that the build needs no CUDA header or library.
struct CudaDriver {
  int (*launch_kernel)(const LaunchConfig* config, uintptr_t function, void** arguments, void** extra);
  int (*get_context)(uintptr_t* context);
  int (*set_context)(uintptr_t context);
  int (*context_device)(int* device);
  int (*error_string)(int error, const char** text);
  int (*current_stream)(int32_t device, void** stream);
  EncodeTensorMap encode_tensor_map;

  explicit CudaDriver(const py::function& address_of) {
    const auto look_up = [&]<typename Pointer>(Pointer& pointer, const char* name) {
      pointer = reinterpret_cast<Pointer>(address_of(name).cast<uintptr_t>());
    };
    look_up(launch_kernel, "cuLaunchKernelEx");
    look_up(get_context, "cuCtxGetCurrent");
    look_up(set_context, "cuCtxSetCurrent");
    look_up(context_device, "cuCtxGetDevice");
    look_up(error_string, "cuGetErrorString");
    look_up(current_stream, "aoti_torch_get_current_cuda_stream");
    look_up(encode_tensor_map, "cuTensorMapEncodeTiled");
  }
};

struct LoadedKernel {
  int device;
  uintptr_t context;  // the device's primary one
  uintptr_t function;
  unsigned threads;
  unsigned shared_bytes;
  bool dependent;
  std::vector<TensorMapFormat> formats;
};

class CudaLauncher final : public Launcher {
 public:
  CudaLauncher(CudaDriver driver, LoadedKernel kernel) : driver_(driver), kernel_(std::move(kernel)) {
    TORCH_CHECK(kernel_.formats.size() <= kMaxTensorMaps, "a kernel may take at most ", kMaxTensorMaps, " descriptors");
  }

  void launch(Grid grid, std::span<uint64_t> words, c10::DeviceIndex device) const override {
    // Triton appends two scratch pointers to every kernel's parameters.
    uint64_t no_scratch = 0;
    c10::SmallVector<void*, 64> arguments;
    for (uint64_t& word : words) arguments.push_back(&word);
    arguments.append(2, &no_scratch);

    void* stream = nullptr;
    TORCH_CHECK(driver_.current_stream(device, &stream) == 0, "Tilewright cannot get the current CUDA stream");

    // A new thread has no context until its first CUDA runtime call, which a cached allocation skips. Another context
    // of the same device must stay current: a green context limits the kernel's SMs and has its own default stream.
    uintptr_t previous = 0;
    driver_.get_context(&previous);
    const bool switches = previous != kernel_.context && !(previous && context_is_on_our_device());
    if (switches) driver_.set_context(kernel_.context);
    int error = 0;
    std::array<TensorMap, kMaxTensorMaps> maps;
    for (size_t i = 0; i < kernel_.formats.size() && error == 0; ++i) {
      error = kernel_.formats[i].encode(driver_.encode_tensor_map, words.data(), maps[i]);
      arguments[kernel_.formats[i].word] = &maps[i];
    }
    DependentLaunch attribute;
    const Grid block{kernel_.threads, 1, 1};
    const LaunchConfig config{grid, block, kernel_.shared_bytes, stream, &attribute, kernel_.dependent};
    if (error == 0) error = driver_.launch_kernel(&config, kernel_.function, arguments.data(), nullptr);
    if (switches && previous) driver_.set_context(previous);

    if (error != 0) {
      const char* text = nullptr;
      driver_.error_string(error, &text);
      const auto message = c10::str("CUDA error: ", text ? text : "unknown", " (while launching a Tilewright kernel)");
      TORCH_CHECK_WITH(OutOfMemoryError, error != kOutOfMemory, message);
      TORCH_CHECK(false, message);
    }
  }

 private:
  static constexpr size_t kMaxTensorMaps = 8;
  static constexpr int kOutOfMemory = 2;

  CudaDriver driver_;
  LoadedKernel kernel_;

  bool context_is_on_our_device() const {
    int current = -1;
    return driver_.context_device(&current) == 0 && current == kernel_.device;
  }
};

}  // namespace tilewright
