// The settings outside a call's arguments that change its plan. They open its key.
#pragma once

#include <ATen/Context.h>
#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/core/DefaultDtype.h>
#include <pybind11/pybind11.h>

namespace tilewright {

// A Python value for this thread. It is kept in PyTorch's thread-local state, which follows a backward pass onto
// autograd's threads where a C++ thread_local would not.
class Scope {
 public:
  static PyObject* get() { return Locals::contains(kName) ? Locals::get(kName)->ptr(nullptr) : Py_None; }

  // Equal values share one object, which is never freed: its address can stand in a key, and needs no GIL.
  static void set(const pybind11::object& value) {
    static auto& interned = *new pybind11::dict;
    static auto& holders = *new std::unordered_map<PyObject*, std::shared_ptr<c10::SafePyObject>>;
    PyObject* first = PyDict_SetDefault(interned.ptr(), value.ptr(), value.ptr());
    if (!first) throw pybind11::error_already_set();
    auto& holder = holders[first];
    if (!holder) holder = std::make_shared<c10::SafePyObject>(first, nullptr);
    Locals::set(kName, holder);
  }

 private:
  using Locals = at::impl::ThreadLocalPythonObjects;
  static inline const std::string kName = "tilewright";
};

struct Ambient {
  static constexpr int8_t kNoFp16SplitK = 16, kNoBf16SplitK = 32;  // ambient.py has the same values

  int16_t device_index = 0;
  int8_t switch_position = 0;  // with the two flags above in its upper bits
  c10::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();
  int16_t deterministic = at::globalContext().deterministicAlgorithms();
  int16_t tf32 = false;
  PyObject* scope = Py_None;

  // These take a few table lookups, which only the operators that need them pay for.
  void read_matrix_settings() {
    const at::Context& context = at::globalContext();
    tf32 = context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) == at::Float32Precision::TF32;
    constexpr auto kNoSplitK = at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
    if (context.allowFP16ReductionCuBLAS() == kNoSplitK) switch_position |= kNoFp16SplitK;
    if (context.allowBF16ReductionCuBLAS() == kNoSplitK) switch_position |= kNoBf16SplitK;
    scope = Scope::get();
  }
};

static_assert(std::has_unique_object_representations_v<Ambient>, "padding would put stray bytes in a key");

}  // namespace tilewright
