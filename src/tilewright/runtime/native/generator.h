// Reserves Philox numbers from a generator, as PyTorch's own random kernels do.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/cuda/PhiloxCudaState.h>
#include <dlfcn.h>

#include <array>
#include <mutex>

namespace tilewright {

// The seed, the offset, and -1. While a CUDA graph is captured: the addresses that will hold the seed and the offset
// on each replay, and what to add to that offset. `Drawn` in core/plan.py numbers them.
using Reservation = std::array<uint64_t, 3>;

using PhiloxCudaState = at::PhiloxCudaState (*)(c10::GeneratorImpl*, uint64_t);

// `CUDAGeneratorImpl::philox_cuda_state` alone knows a capture's offsets. It is looked up by name, so that this module
// links to no GPU library.
inline PhiloxCudaState philox_cuda_state() {
  static void* const address = [] {
    void* torch = dlopen("libtorch.so", RTLD_LAZY | RTLD_NOLOAD);
    return torch ? dlsym(torch, "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm") : nullptr;
  }();
  return reinterpret_cast<PhiloxCudaState>(address);
}

// Takes so many words of each subsequence, from `given` or else from the device's default generator.
inline Reservation reserve(const at::Generator& given, c10::Device device, uint64_t words) {
  constexpr uint64_t kNotCaptured = -1;
  at::Generator generator = given.defined() ? given : at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  if (device.is_cpu()) return {generator.get<at::CPUGeneratorImpl>()->random64(), 0, kNotCaptured};  // it has no offset
  if (device.is_cuda() && philox_cuda_state()) {
    const at::PhiloxCudaState state = philox_cuda_state()(generator.unsafeGetGeneratorImpl(), words);
    return {state.seed_.val, state.offset_.val, state.captured_ ? state.offset_intragraph_ : kNotCaptured};
  }
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + words);
  return {generator.current_seed(), offset, kNotCaptured};
}

}  // namespace tilewright
