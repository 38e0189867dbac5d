// A dispatcher call, split into the key that decides its plan and the values that a replay needs.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/SmallVector.h>

#include <bit>
#include <cstring>
#include <list>
#include <span>
#include <string_view>

namespace tilewright {

// The low byte of each value's first word in a key.
enum class Tag : uint8_t { None, Bool, Int, Float, String, List, Tensor, Number, Device, Size };

// A tensor's or a number's first word.
struct Header {
  Tag tag;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  bool aligned = false;        // to 16 bytes
  bool small_storage = false;  // under 2 GiB
  bool wrapped = false;        // a Python number, which ranks below 0-d tensors in type promotion
  uint8_t unused = 0;
  uint16_t rank = 0;
};

// The native module's own reasons to decline a call. No planner is asked about the first three.
enum class Obstacle { OtherDevice, SpecialTensor, SpecialValue, OutOfBounds, Overlap, None };

struct Parameter {
  bool run_time;  // a number or 0-d CPU tensor here is a kernel argument: only its type is in the key
  bool written;
  bool sized;           // an integer here is a size, which a general plan takes as an input
  bool listed = false;  // an item of a list
};

struct Operand {
  const at::Tensor* tensor;
  bool written;
  bool listed = false;
};

class KeyedCall {
 public:
  c10::SmallVector<int64_t, 64> key;
  c10::SmallVector<Operand, 8> operands;
  c10::SmallVector<c10::Scalar, 4> numbers;
  at::Generator generator;         // undefined for the default one
  std::list<at::Tensor> adopted;  // the buffers of earlier stages, which are the last operands
  Obstacle obstacle = Obstacle::None;
  bool writes = false;

  explicit KeyedCall(c10::DeviceType type) : type_(type) {}

  c10::Device device() const { return {type_, index_}; }

  bool on_current_device() const { return known_current_ || current_device() == device(); }

  std::string_view bytes() const { return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)}; }

  void add(const c10::IValue& value, Parameter parameter) {
    if (value.isTensor()) return add_tensor(value.toTensor(), parameter);
    if (value.isNone()) return push(Tag::None);
    if (value.isInt() || value.isDouble() || value.isBool()) {
      if (parameter.run_time) {
        const c10::Scalar number = value.toScalar();
        return add_number(number, number.type(), /*wrapped=*/true);
      }
      if (value.isInt()) return push(parameter.sized ? Tag::Size : Tag::Int, value.toInt());
      if (value.isBool()) return push(Tag::Bool, value.toBool());
      return push(Tag::Float, std::bit_cast<int64_t>(value.toDouble()));
    }
    if (value.isList()) {
      const auto items = value.toListRef();
      push(Tag::List, items.size());
      parameter.listed = true;
      for (const c10::IValue& item : items) add(item, parameter);
      return;
    }
    if (value.isDevice()) return add_device(value.toDevice());
    if (value.isString()) return add_string(value.toStringView());
    if (value.isGenerator()) return add_generator(value.toGenerator());
    obstacle = Obstacle::SpecialValue;
  }

  // Makes this the call of the next stage, given what the last one allocated and the integer that it waited for.
  void advance(std::span<at::Tensor> buffers, int64_t reading) {
    for (at::Tensor& buffer : buffers) operands.push_back({&adopted.emplace_back(std::move(buffer)), false});
    push(Tag::Size, reading);
  }

  // Whether a kernel can read the values from memory: no conj or neg bit, names, subclass or freed storage.
  static bool is_plain(const c10::TensorImpl& impl) {
    using c10::DispatchKey;
    static const c10::DispatchKeySet ordinary =
        c10::DispatchKeySet({DispatchKey::Dense, DispatchKey::ADInplaceOrView, DispatchKey::AutogradFunctionality}) |
        c10::autocast_dispatch_keyset;
    const uint64_t unusual = impl.key_set().raw_repr() & ~(ordinary.raw_repr() | c10::full_backend_mask);
    return unusual == 0 && impl.has_storage() && (impl.unsafe_storage().data() || impl.numel() == 0);
  }

 private:
  c10::DeviceType type_;
  c10::DeviceIndex index_ = -1;
  bool known_current_ = false;

  c10::Device current_device() const { return c10::impl::getDeviceGuardImpl(type_)->getDevice(); }

  void push(Tag tag) { key.push_back(static_cast<int64_t>(tag)); }
  void push(Tag tag, int64_t payload) { key.append({static_cast<int64_t>(tag), payload}); }
  void push(Header header) { key.push_back(std::bit_cast<int64_t>(header)); }

  void run_on(c10::Device device) {
    if (device.type() != type_ || (index_ >= 0 && device.index() != index_)) {
      obstacle = Obstacle::OtherDevice;
    } else {
      index_ = device.index();
    }
  }

  void add_device(c10::Device device) {
    if (device.is_cpu()) {
      device = c10::Device(c10::kCPU);
    } else if (device.type() == type_ && !device.has_index()) {
      device = current_device();
      known_current_ = true;
    }
    run_on(device);
    push(Tag::Device);
  }

  void add_generator(at::Generator given) {
    if (given.defined() && given.device().type() != type_) obstacle = Obstacle::OtherDevice;
    generator = std::move(given);
    push(Tag::None);
  }

  void add_string(std::string_view text) {
    push(Tag::String, text.size());
    const size_t start = key.size();
    key.resize(start + (text.size() + 7) / 8, 0);
    std::memcpy(key.data() + start, text.data(), text.size());
  }

  void add_number(const c10::Scalar& number, c10::ScalarType dtype, bool wrapped) {
    numbers.push_back(number);
    push(Header{.tag = Tag::Number, .dtype = dtype, .wrapped = wrapped});
  }

  void add_tensor(const at::Tensor& tensor, Parameter parameter) {
    if (!tensor.defined()) return push(Tag::None);
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!is_plain(impl)) {
      obstacle = Obstacle::SpecialTensor;
      return;
    }
    const bool host_scalar = type_ != c10::kCPU && impl.is_cpu() && impl.dim() == 0;
    if (impl.is_wrapped_number() || host_scalar) {
      if (parameter.run_time && !parameter.written) return add_host_scalar(tensor);
      obstacle = Obstacle::OtherDevice;
      return;
    }

    run_on(impl.device());
    operands.push_back({&tensor, parameter.written, parameter.listed});
    writes |= parameter.written;
    // Both the base and the offset must be aligned, so that the tensor stays aligned if its storage is reallocated.
    const c10::Storage& storage = impl.unsafe_storage();
    const auto address = reinterpret_cast<uintptr_t>(storage.data()) | (impl.storage_offset() * impl.itemsize());
    push(Header{.tag = Tag::Tensor,
                .dtype = tensor.scalar_type(),
                .aligned = address % 16 == 0,
                .small_storage = storage.nbytes() <= INT32_MAX,
                .rank = static_cast<uint16_t>(impl.dim())});
    key.append(impl.sizes().begin(), impl.sizes().end());
    key.append(impl.strides().begin(), impl.strides().end());
  }

  void add_host_scalar(const at::Tensor& tensor) {
    const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    switch (const c10::ScalarType dtype = tensor.scalar_type()) {
#define TILEWRIGHT_READ(type, name) \
  case c10::ScalarType::name:       \
    return add_number(*static_cast<const type*>(tensor.const_data_ptr()), dtype, wrapped);
      AT_FORALL_SCALAR_TYPES_AND3(Bool, Half, BFloat16, TILEWRIGHT_READ)
#undef TILEWRIGHT_READ
      default:
        obstacle = Obstacle::SpecialValue;
    }
  }
};

}  // namespace tilewright
