// A plan in the form that is replayed: check, allocate, launch.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "call.h"
#include "generator.h"
#include "launch.h"

namespace tilewright {

using Counter = std::atomic<int64_t>;

// A tensor to allocate or, if its slot is an operand's, an empty `out=` tensor to resize.
struct Buffer {
  size_t slot;
  c10::ScalarType dtype;
  c10::DimVector sizes;
  c10::DimVector strides;

  bool operator==(const Buffer&) const = default;
};

inline uint64_t to_word(const c10::Scalar& number, c10::ScalarType width) {
  const bool floating = number.isFloatingPoint();
  switch (width) {
    case c10::kDouble:
      return std::bit_cast<uint64_t>(number.toDouble());
    case c10::kFloat:
      return std::bit_cast<uint32_t>(floating ? static_cast<float>(number.toDouble())
                                              : static_cast<float>(number.toLong()));
    case c10::kBool:
      return number.toDouble() != 0;
    default:  // a narrower integer is the word's low bytes
      return floating ? static_cast<int64_t>(number.toDouble()) : number.toLong();
  }
}

struct Argument {
  enum class Source : uint8_t { Constant, Pointer, Number, Reciprocal, Register, Drawn } source;
  c10::ScalarType width;  // of a number
  uint32_t slot;
  uint64_t word;  // a constant's bits, or a pointer's offset in bytes

  bool operator==(const Argument&) const = default;

  uint64_t resolve(c10::ArrayRef<uintptr_t> addresses, c10::ArrayRef<c10::Scalar> numbers,
                   const Reservation& drawn) const {
    if (source == Source::Constant) return word;
    if (source == Source::Pointer) return addresses[slot] + word;
    if (source == Source::Drawn) return drawn[slot];
    return source == Source::Number ? to_word(numbers[slot], width) : to_word(1 / numbers[slot].toDouble(), width);
  }
};

struct Launch {
  std::shared_ptr<const Launcher> launcher;
  Grid grid;
  std::vector<Argument> arguments;

  bool operator==(const Launch&) const = default;
};

struct Bound {
  size_t slot;
  double low;
  double high;
  bool allow_nonfinite;

  bool operator==(const Bound&) const = default;
  bool holds(double value) const { return std::isfinite(value) ? low <= value && value <= high : allow_nonfinite; }
};

struct Result {
  c10::SmallVector<size_t, 1> slots;  // none for an undefined tensor
  bool is_list;
  std::optional<int64_t> integer = {};  // instead of tensors

  bool operator==(const Result&) const = default;
};

// The addresses from an operand's first element to the end of its last.
struct Span {
  uintptr_t begin;
  uintptr_t end;
  const Operand* operand;

  explicit Span(const Operand& of) : begin(reinterpret_cast<uintptr_t>(of.tensor->const_data_ptr())), operand(&of) {
    const auto sizes = of.tensor->sizes(), strides = of.tensor->strides();
    int64_t last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
    end = begin + (last + 1) * of.tensor->itemsize();
  }
};

inline bool same_elements(const at::Tensor& a, const at::Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.itemsize() == b.itemsize() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

struct Plan {
  std::string key;
  Counter* declined = nullptr;  // set if the planner declined; nothing below is used then
  bool lasting = true;          // false if it declined for a cause that may pass, such as a full disk
  std::vector<Bound> bounds;
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
  std::vector<Result> results;
  uint64_t random_words = 0;
  std::optional<Argument> awaited;  // an integer in a buffer, on which the next stage depends
  bool elementwise = false;  // an output may be the very elements of an input
  bool counts_writes = true;

  bool does_as(const Plan& other) const {
    return declined == other.declined && bounds == other.bounds && buffers == other.buffers &&
           launches == other.launches && results == other.results && random_words == other.random_words &&
           awaited == other.awaited;
  }

  // Replaces the call's arguments on the stack with its results, or returns why not and leaves the stack alone.
  // A plan with an awaited integer also leaves it alone, and advances the call instead.
  Obstacle replay(KeyedCall& call, std::vector<c10::IValue>& stack, size_t argument_count) const {
    for (const Bound& bound : bounds) {
      if (!bound.holds(call.numbers[bound.slot].toDouble())) return Obstacle::OutOfBounds;
    }
    c10::OptionalDeviceGuard guard;
    if (!call.on_current_device()) guard.reset_device(call.device());
    const size_t operand_count = call.operands.size();
    c10::SmallVector<at::Tensor, 4> allocated;
    for (const Buffer& buffer : buffers) {
      if (buffer.slot < operand_count) {
        if (shares_storage(call, buffer.slot)) return Obstacle::Overlap;
        resize(*call.operands[buffer.slot].tensor, buffer);
      } else {
        allocated.push_back(allocate(buffer, call.device()));
      }
    }
    if (call.writes && writes_over_an_operand(call)) return Obstacle::Overlap;

    c10::SmallVector<uintptr_t, 12> addresses;
    for (const auto [tensor, written, listed] : call.operands) {
      // The dispatcher counts writes to single tensors for autograd, and leaves those in lists to the kernel.
      if (written && listed && counts_writes) tensor->unsafeGetTensorImpl()->bump_version();
      // Asking for the mutable pointer gives a copy-on-write tensor its own memory.
      addresses.push_back(reinterpret_cast<uintptr_t>(written ? tensor->mutable_data_ptr() : tensor->const_data_ptr()));
    }
    for (const at::Tensor& tensor : allocated)
      addresses.push_back(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()));

    const Reservation drawn = random_words ? reserve(call.generator, call.device(), random_words) : Reservation{};
    for (const Launch& launch : launches) {
      c10::SmallVector<uint64_t, 64> words;
      for (const Argument& argument : launch.arguments)
        words.push_back(argument.resolve(addresses, call.numbers, drawn));
      launch.launcher->launch(launch.grid, words, call.device().index());
    }

    if (awaited) {
      const size_t slot = awaited->slot;
      const at::Tensor& holder = slot < operand_count ? *call.operands[slot].tensor : allocated[slot - operand_count];
      const int64_t offset = holder.storage_offset() + awaited->word / holder.itemsize();
      call.advance(allocated, holder.as_strided({}, {}, offset).item<int64_t>());
      return Obstacle::None;
    }

    const auto take = [&](size_t slot) -> at::Tensor {
      return slot < operand_count ? at::Tensor(*call.operands[slot].tensor)
                                  : std::move(allocated[slot - operand_count]);
    };
    c10::SmallVector<c10::IValue, 3> values;
    for (const Result& result : results) {
      if (result.integer) {
        values.emplace_back(*result.integer);
      } else if (result.is_list) {
        c10::List<at::Tensor> list;
        for (const size_t slot : result.slots) list.push_back(take(slot));
        values.emplace_back(std::move(list));
      } else {
        values.emplace_back(result.slots.empty() ? at::Tensor() : take(result.slots[0]));
      }
    }
    stack.erase(stack.end() - argument_count, stack.end());
    for (c10::IValue& value : values) stack.push_back(std::move(value));
    return Obstacle::None;
  }

 private:
  // Resizing an output that shares an input's storage could change the input.
  static bool shares_storage(const KeyedCall& call, size_t slot) {
    const at::Tensor& out = *call.operands[slot].tensor;
    return std::count_if(call.operands.begin(), call.operands.end(),
                         [&](const Operand& x) { return x.tensor->is_alias_of(out); }) > 1;
  }

  // Sorts by address instead of comparing all pairs, because an optimizer's call has hundreds of operands.
  bool writes_over_an_operand(const KeyedCall& call) const {
    c10::SmallVector<Span, 8> spans;
    for (const Operand& operand : call.operands) {
      if (operand.tensor->numel() > 0) spans.emplace_back(operand);
    }
    std::sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) { return a.begin < b.begin; });
    for (auto first = spans.begin(); first != spans.end(); ++first) {
      for (auto second = first + 1; second != spans.end() && second->begin < first->end; ++second) {
        const Operand &a = *first->operand, &b = *second->operand;
        if (!a.written && !b.written) continue;
        if (!elementwise || (a.written && b.written) || !same_elements(*a.tensor, *b.tensor)) return true;
      }
    }
    return false;
  }

  static at::Tensor allocate(const Buffer& buffer, c10::Device device) {
    if (device.is_cuda()) {  // the same allocation, without a second trip through the dispatcher
      return at::detail::empty_strided_generic(buffer.sizes, buffer.strides,
                                               at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                               c10::DispatchKeySet(c10::DispatchKey::CUDA), buffer.dtype);
    }
    return at::empty_strided(buffer.sizes, buffer.strides, at::TensorOptions(device).dtype(buffer.dtype));
  }

  static void resize(const at::Tensor& out, const Buffer& buffer) {
    out.resize_(buffer.sizes);
    out.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(buffer.sizes), c10::IntArrayRef(buffer.strides));
  }
};

}  // namespace tilewright
