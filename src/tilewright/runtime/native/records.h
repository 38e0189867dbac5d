// The NamedTuples of core/spec.py and core/plan.py, as the native module sees them.
#pragma once

#include <c10/core/ScalarType.h>
#include <pybind11/pybind11.h>

#include <span>

namespace tilewright {

namespace py = pybind11;

// A field is read by its position, and named by an enumerator: `field(launch, record::Launch::grid)`.
#define TILEWRIGHT_RECORD(Name, ...)                     \
  struct Name {                                          \
    enum : size_t { __VA_ARGS__ };                       \
    static constexpr const char* kName = #Name;          \
    static constexpr const char* kFields = #__VA_ARGS__; \
  }

namespace record {
TILEWRIGHT_RECORD(Spec, slot, dtype, shape, strides, aligned, small_storage, offset);
TILEWRIGHT_RECORD(Number, slot, dtype, wrapped, inverted);
TILEWRIGHT_RECORD(Scalar, source, dtype);
TILEWRIGHT_RECORD(Drawn, part);
TILEWRIGHT_RECORD(Multiple, value, of);
TILEWRIGHT_RECORD(Descriptor, base, shape, strides, block, layout, rounds_to_tf32);
TILEWRIGHT_RECORD(Bound, number, low, high, allow_nonfinite);
TILEWRIGHT_RECORD(Launch, kernel, grid, args, constants, num_warps, options, pdl);
TILEWRIGHT_RECORD(Plan, buffers, bounds, launches, results, random_words, awaited);
}  // namespace record

// Returns the Python class, after checking that its fields are the ones declared above.
template <typename Record>
py::object record_class() {
  const py::object type = py::module_::import("tilewright.core").attr(Record::kName);
  const auto fields = py::str(", ").attr("join")(type.attr("_fields")).cast<std::string>();
  TORCH_CHECK(fields == Record::kFields, Record::kName, " has the fields ", fields, ", and not ", Record::kFields);
  return type;
}

struct PythonTypes {
  py::object spec = record_class<record::Spec>();
  py::object number = record_class<record::Number>();
  py::object scalar = record_class<record::Scalar>();
  py::object drawn = record_class<record::Drawn>();
  py::object multiple = record_class<record::Multiple>();
  py::object descriptor = record_class<record::Descriptor>();
  py::object value_name = py::module_::import("sys").attr("intern")("value");  // for reading a tl.constexpr
  py::list dtypes;                                                             // by ScalarType
  py::dict scalar_types;

  PythonTypes() {
    record_class<record::Bound>(), record_class<record::Launch>(), record_class<record::Plan>();
    for (int code = 0; code < static_cast<int>(c10::ScalarType::Undefined); ++code) {
      const std::string name(c10::getDtypeNames(static_cast<c10::ScalarType>(code)).first);
      dtypes.append(py::getattr(py::module_::import("torch"), name.c_str(), py::none()));
      scalar_types[dtypes[code]] = code;
    }
  }

  c10::ScalarType scalar_type(py::handle dtype) const {
    return static_cast<c10::ScalarType>(scalar_types[dtype].cast<int>());
  }
};

// Borrowed from a tuple or a list. Python's iterators would cost more than all that is done with the items.
inline std::span<PyObject* const> items(py::handle sequence) {
  PyObject* object = sequence.ptr();
  if (!PyTuple_Check(object) && !PyList_Check(object)) throw py::type_error("a plan's record is not a tuple or a list");
  return {PySequence_Fast_ITEMS(object), static_cast<size_t>(Py_SIZE(object))};
}

inline py::handle field(py::handle record, size_t index) {
  const auto fields = items(record);
  if (index >= fields.size()) throw py::index_error("a plan's record lacks a field");
  return fields[index];
}

inline bool is_a(py::handle value, py::handle type) { return py::type::handle_of(value).is(type); }

}  // namespace tilewright
