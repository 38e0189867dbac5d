// Hashes a graph of Python objects, such as a model, quickly enough to do so on every call.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>

#include "records.h"

namespace tilewright {

namespace py = pybind11;

class Hash {
 public:
  uint64_t value = 0;

  void add(uint64_t word) {
    value = (value ^ word) * 0x9E3779B97F4A7C15;
    value = std::rotl(value, 29) * 0xBF58476D1CE4E5B9 + 1;
  }
  void add(const void* address) { add(reinterpret_cast<uintptr_t>(address)); }
};

// Numbers and strings count by value, and containers and instances of the `opened` classes by their contents. A tensor
// counts by its class and dtype, and any other object by its address.
class Fingerprint {
 public:
  Fingerprint(py::handle root, py::tuple opened, py::tuple skipped) : opened_(opened), skipped_(skipped) {
    visit(root.ptr());
  }

  // The hash, the classes of the opened instances, the tensors and the other objects.
  py::tuple results() const { return py::make_tuple(hash_.value, classes_, tensors_, others_); }

 private:
  const py::tuple opened_;
  const py::tuple skipped_;  // names of attributes, which Python interns, and the code objects of hooks
  Hash hash_;
  py::set classes_;
  py::list tensors_, others_;
  ska::flat_hash_map<PyObject*, uint64_t> numbers_;  // of the objects that were entered, which may be shared

  void visit(PyObject* x) {
    hash_.add(Py_TYPE(x));
    if (PyUnicode_CheckExact(x)) {
      hash_.add(PyObject_Hash(x));
    } else if (PyLong_Check(x)) {
      hash_.add(PyLong_AsUnsignedLongLongMask(x));
    } else if (PyFloat_Check(x)) {
      hash_.add(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(x)));
    } else if (PyDict_Check(x)) {
      if (PyDict_GET_SIZE(x) && enter(x)) visit_dict(x);
    } else if (PyList_Check(x) || PyTuple_Check(x) || PyAnySet_Check(x)) {
      if (PyObject_Size(x) == 0 || (!PyTuple_Check(x) && !enter(x))) return;
      for (const py::handle item : py::handle(x)) visit(item.ptr());
      hash_.add(nullptr);
    } else if (is_instance(x, THPVariableClass)) {
      hash_.add(static_cast<uint64_t>(THPVariable_Unpack(x).scalar_type()));
      tensors_.append(x);
    } else if (is_opened(x)) {
      classes_.add(py::type::handle_of(x));
      if (enter(x)) visit_dict(py::handle(x).attr("__dict__").ptr());
    } else if (x != Py_None) {
      hash_.add(x);
      others_.append(x);
    }
  }

  void visit_dict(PyObject* dict) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
      if (std::ranges::count(items(skipped_), key)) continue;
      if (PyFunction_Check(value) && std::ranges::count(items(skipped_), PyFunction_GET_CODE(value))) continue;
      visit(key);
      visit(value);
    }
    hash_.add(nullptr);
  }

  bool enter(PyObject* x) {
    const auto [entry, is_new] = numbers_.emplace(x, numbers_.size());
    hash_.add(entry->second);
    return is_new;
  }

  static bool is_instance(PyObject* x, PyObject* cls) {
    return PyObject_TypeCheck(x, reinterpret_cast<PyTypeObject*>(cls));
  }

  bool is_opened(PyObject* x) const {
    return std::ranges::any_of(items(opened_), [&](PyObject* cls) { return is_instance(x, cls); });
  }
};

// Of where the tensors' elements are.
inline uint64_t hash_layouts(const py::list& tensors) {
  Hash hash;
  for (const py::handle item : tensors) {
    const at::Tensor& x = THPVariable_Unpack(item.ptr());
    hash.add(x.const_data_ptr());
    for (const int64_t size : x.sizes()) hash.add(size);
    for (const int64_t stride : x.strides()) hash.add(stride);
  }
  return hash.value;
}

}  // namespace tilewright
