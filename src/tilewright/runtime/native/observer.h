// Shows served calls to Python, with their tensors, so that `tilewright.verify` can repeat them on PyTorch's kernel.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>

#include "launch.h"

namespace tilewright {

class Observer {
 public:
  // `callable(overload, device type, settings, arguments)` runs before a call. It returns None, or a function that
  // is given the results afterwards. None removes it.
  void set(py::object callable) {
    present_ = !callable.is_none();
    callable_ = std::move(callable);
  }

  bool present() const { return present_.load(std::memory_order_relaxed); }

  // The caller holds the GIL for these two.
  py::object before(const std::string& overload, c10::DeviceType device, const py::tuple& settings,
                    c10::ArrayRef<c10::IValue> arguments) const {
    const py::object callable = callable_;  // another thread may replace it meanwhile
    if (callable.is_none()) return callable;
    const Unseen unseen;
    return callable(overload, c10::DeviceTypeName(device, /*lower_case=*/true), settings, to_python(arguments));
  }

  static void after(const py::object& finish, c10::ArrayRef<c10::IValue> results) {
    if (finish.is_none()) return;
    const Unseen unseen;
    finish(to_python(results));
  }

  // Calls `function` as an observer is called.
  static py::object unobserved(const py::object& function) {
    const Unseen unseen;
    return function();
  }

 private:
  std::atomic<bool> present_{false};
  py::object callable_ = py::none();

  // The observer's own operators go to PyTorch's kernels, past autograd, autocast, transforms and modes.
  struct Unseen {
    Callback callback;
    c10::impl::ForceDispatchKeyGuard keys{
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
  };

  static py::object to_python(c10::ArrayRef<c10::IValue> values) {
    py::list list;
    for (const c10::IValue& value : values) list.append(to_python(value));
    return list;
  }

  // A tensor goes as another view of its memory, so that the program's own gains no Python object. A number that
  // PyTorch has wrapped in a tensor stays wrapped, and so promotes as it did.
  static py::object to_python(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) return py::cast(at::Tensor(value.toTensor().tensor_data()));
    if (value.isBool()) return py::bool_(value.toBool());
    if (value.isInt()) return py::int_(value.toInt());
    if (value.isDouble()) return py::float_(value.toDouble());
    if (value.isString()) return py::str(value.toStringRef());
    if (value.isDevice()) return py::cast(value.toDevice());
    if (value.isGenerator() && value.toGenerator().defined()) return py::cast(value.toGenerator());
    return value.isList() ? to_python(value.toListRef()) : py::none();
  }
};

}  // namespace tilewright
