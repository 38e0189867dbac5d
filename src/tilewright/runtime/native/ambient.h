// The settings outside a call's arguments that change its plan. They open its key.
#pragma once

#include <ATen/Context.h>
#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/core/DefaultDtype.h>
#include <pybind11/pybind11.h>

namespace tilewright {

struct Ambient {
  // PyTorch's thread-local state follows a backward pass onto autograd's threads, where a C++ thread_local would not.
  static inline const std::string kScope = "tilewright";

  int16_t device_index = 0;
  int8_t switch_position = 0;
  c10::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();
  int16_t deterministic = at::globalContext().deterministicAlgorithms();
  int16_t tf32 = false;
  PyObject* scope = Py_None;  // interned by Python and never freed, so its address is its identity

  // These take a few table lookups, which only the operators that need them pay for.
  void read_matrix_settings() {
    tf32 = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
           at::Float32Precision::TF32;
    if (at::impl::ThreadLocalPythonObjects::contains(kScope)) {
      const auto& held = at::impl::ThreadLocalPythonObjects::get(kScope);
      scope = held->ptr(&held->pyinterpreter());
    }
  }
};

static_assert(std::has_unique_object_representations_v<Ambient>, "padding would put stray bytes in a key");

}  // namespace tilewright
