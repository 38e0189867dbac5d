// A key for all that Python can learn of some tensors without reading their values. See runtime/decisions.py.
#pragma once

#include "call.h"
#include "shortcut.h"

namespace tilewright {

// Takes an object, which counts by its address, and then tensors or None. Returns bytes, or None for anything unusual.
// It is bound without pybind11, whose dispatch takes longer than this does.
inline PyObject* describe(PyObject*, PyObject* const* values, Py_ssize_t count) try {
  if (count == 0) Py_RETURN_NONE;
  const auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;  // autocast turns its keys on here
  c10::SmallVector<int64_t, 64> key{reinterpret_cast<int64_t>(values[0]), c10::GradMode::is_enabled(),
                                    static_cast<int64_t>(excluded.raw_repr())};
  for (PyObject* value : std::span(values + 1, count - 1)) {
    if (value == Py_None) {
      key.push_back(-1);
      continue;
    }
    if (!THPVariable_CheckExact(value)) Py_RETURN_NONE;
    const at::Tensor& x = THPVariable_Unpack(value);
    if (!KeyedCall::is_plain(*x.unsafeGetTensorImpl())) Py_RETURN_NONE;
    const c10::Device device = x.device();
    const std::array<int8_t, 8> traits{static_cast<int8_t>(x.scalar_type()), static_cast<int8_t>(device.type()),
                                       device.index(), x.requires_grad(),
                                       reinterpret_cast<PyObject*>(Py_TYPE(value)) == THPVariableClass};
    key.append({x.dim(), std::bit_cast<int64_t>(traits)});
    key.append(x.sizes().begin(), x.sizes().end());
    key.append(x.strides().begin(), x.strides().end());
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(key.data()), key.size_in_bytes());
} catch (const std::exception&) {
  // A CUDA graph's overwritten output refuses to give its address. PyTorch says so when the tensor is used.
  Py_RETURN_NONE;
}

}  // namespace tilewright
