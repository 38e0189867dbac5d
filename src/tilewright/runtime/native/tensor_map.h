// TMA descriptors. Each holds its tensor's address, so it is encoded on every launch.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace tilewright {

// The driver's CUtensorMap, and its cuTensorMapEncodeTiled.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

using EncodeTensorMap = int (*)(TensorMap* map, int dtype, unsigned rank, uint64_t address, const uint64_t* shape,
                                const uint64_t* strides, const uint32_t* box, const uint32_t* element_steps,
                                int interleave, int swizzle, int l2_promotion, int fill);

// What a binary expects of one descriptor parameter.
struct TensorMapFormat {
  static constexpr size_t kMaxRank = 5;
  static constexpr int kPromote128Bytes = 2;

  size_t word;  // the index of the address among the kernel's words. The shape and the strides follow it
  int dtype;
  unsigned itemsize;
  int swizzle;
  bool fp4_padded;  // the last size is given in bytes, and both the driver and the kernel want it in 4-bit values
  int driver_version;
  std::vector<uint32_t> box;

  // The driver wants the fastest dimension first, and the other dimensions' strides in bytes.
  int encode(EncodeTensorMap encoder, uint64_t* words, TensorMap& map) const {
    const size_t rank = box.size();
    uint64_t *given_shape = words + word + 1, *given_strides = given_shape + rank;
    if (fp4_padded) given_shape[rank - 1] *= 2;
    std::array<uint64_t, kMaxRank> shape, strides;
    std::array<uint32_t, kMaxRank> sides, steps;
    uint64_t span_bytes = 1;
    for (size_t dim = 0; dim < rank; ++dim) {
      const size_t given = rank - 1 - dim;
      shape[dim] = given_shape[given];
      strides[dim] = given_strides[given] * itemsize;
      sides[dim] = box[given];
      steps[dim] = 1;
      span_bytes += (shape[dim] - 1) * strides[dim];
    }
    const int error = encoder(&map, dtype, rank, words[word], shape.data(), strides.data() + 1, sides.data(),
                              steps.data(), /*interleave=*/0, swizzle, kPromote128Bytes, /*fill=*/0);
    // Drivers up to CUDA 13.1 set a bit with which Blackwell faults on a small tensor that is not dense.
    if (driver_version <= 13'010 && span_bytes < 128 * 1024) map.opaque[1] &= ~(uint64_t{1} << 21);
    return error;
  }
};

}  // namespace tilewright
