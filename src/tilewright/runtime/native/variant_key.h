// The key of a launch's binary: all that compiler/variant.py specialises it on, and no run-time value.
#pragma once

#include "convert.h"

namespace tilewright {

class VariantKey {
 public:
  VariantKey(py::handle launch, const PythonTypes& types) : types_(types) {
    add_constant(field(launch, 0));
    add_argument(field(launch, 2));
    for (const auto [name, value] : py::reinterpret_borrow<py::dict>(field(launch, 3))) {
      add_constant(name);
      add_constant(value);
    }
    add_constant(field(launch, 4));
    add_constant(field(launch, 5));
    add_constant(field(launch, 6));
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

  void add_argument(py::handle value) {
    if (PyTuple_CheckExact(value.ptr())) {
      add('(', items(value).size());
      for (const py::handle item : items(value)) add_argument(item);
    } else if (PyLong_Check(value.ptr())) {
      const auto integer = value.cast<int64_t>();
      add('i', integer == static_cast<int32_t>(integer));
    } else if (is_a(value, types_.spec)) {
      add('*', field(value, 1).ptr());
      add('a', field(value, 4).cast<bool>());
      add('s', field(value, 5).cast<bool>());
    } else if (is_a(value, types_.scalar)) {
      add('n', field(value, 1).ptr());
    } else if (is_a(value, types_.multiple)) {
      add('%', field(value, 1).cast<int64_t>());
      add_argument(field(value, 0));
    } else if (is_a(value, types_.descriptor)) {
      add('d', field(field(value, 0), 1).ptr());
      add_constant(field(value, 3));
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
    } else if (PyTuple_CheckExact(value.ptr())) {
      add('T', items(value).size());
      for (const py::handle item : items(value)) add_constant(item);
    } else {
      add('@', value.ptr());
    }
  }
};

}  // namespace tilewright
