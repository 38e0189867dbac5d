// The key of a launch's binary: all that compiler/variant.py specialises it on, and no run-time value.
#pragma once

#include <c10/util/SmallVector.h>

#include "records.h"

namespace tilewright {

class VariantKey {
 public:
  VariantKey(py::handle launch, const PythonTypes& types) : types_(types) {
    using record::Launch;
    add_constant(field(launch, Launch::kernel));
    add_argument(field(launch, Launch::args));
    for (const auto [name, value] : py::reinterpret_borrow<py::dict>(field(launch, Launch::constants))) {
      add_constant(name);
      add_constant(value);
    }
    for (const size_t setting : {Launch::num_warps, Launch::options, Launch::pdl}) add_constant(field(launch, setting));
  }

  py::bytes bytes() const { return {key_.data(), key_.size()}; }

 private:
  const PythonTypes& types_;
  c10::SmallVector<char, 2048> key_;

  template <typename Value>
  void add(char kind, Value value) {
    const auto* bytes = reinterpret_cast<const char*>(&value);
    key_.push_back(kind);
    key_.append(bytes, bytes + sizeof value);
  }

  // A named tuple's class is part of the key, because the binary depends on which name is at which position.
  std::span<PyObject* const> open_tuple(py::handle value) {
    if (!PyTuple_CheckExact(value.ptr())) add('N', Py_TYPE(value.ptr()));
    add('(', items(value).size());
    return items(value);
  }

  void add_argument(py::handle value) {
    using record::Spec;
    if (PyLong_Check(value.ptr())) {
      const auto integer = value.cast<int64_t>();
      add('i', integer == static_cast<int32_t>(integer));
    } else if (is_a(value, types_.spec)) {
      add('*', field(value, Spec::dtype).ptr());
      add('a', field(value, Spec::aligned).cast<bool>());
      add('s', field(value, Spec::small_storage).cast<bool>());
    } else if (is_a(value, types_.scalar)) {
      add('n', field(value, record::Scalar::dtype).ptr());
    } else if (is_a(value, types_.multiple)) {
      add('%', field(value, record::Multiple::of).cast<int64_t>());
      add_argument(field(value, record::Multiple::value));
    } else if (is_a(value, types_.descriptor)) {
      add('d', field(field(value, record::Descriptor::base), Spec::dtype).ptr());
      add_constant(field(value, record::Descriptor::block));
      add_constant(field(value, record::Descriptor::layout));
      add('r', field(value, record::Descriptor::rounds_to_tf32).cast<bool>());
    } else if (PyTuple_Check(value.ptr())) {  // after the records above, which are tuples too
      for (const py::handle item : open_tuple(value)) add_argument(item);
    } else if (value.is_none()) {
      add_constant(value);
    } else {
      add_constant(value.attr(types_.value_name));
    }
  }

  void add_constant(py::handle value) {
    if (PyLong_CheckExact(value.ptr())) {
      add('I', value.cast<int64_t>());
    } else if (PyFloat_CheckExact(value.ptr())) {
      add('F', value.cast<double>());
    } else if (PyUnicode_CheckExact(value.ptr())) {
      const auto text = value.cast<std::string_view>();
      add('S', text.size());
      key_.append(text.begin(), text.end());
    } else if (PyTuple_Check(value.ptr())) {
      add('T', true);  // one constexpr that holds a tuple is not a tuple of constexprs
      for (const py::handle item : open_tuple(value)) add_constant(item);
    } else {
      add('@', value.ptr());
    }
  }
};

}  // namespace tilewright
