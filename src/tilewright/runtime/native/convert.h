// Keys to a planner's arguments, and its answer to a replayable plan. All of this runs with the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <span>

#include "plan.h"

namespace tilewright {

// The Python types that cross the boundary. Fields are read by position: see core/spec.py and core/plan.py.
struct PythonTypes {
  py::object spec;
  py::object number;
  py::object scalar;
  py::object multiple;
  py::object descriptor;
  py::tuple dtypes;  // by ScalarType
  py::dict scalar_types;
  py::object value_name;  // "value", interned, for reading a tl.constexpr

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

// A planner's arguments come from the key alone, so a plan cannot depend on anything that the key lacks.
class KeyReader {
 public:
  KeyReader(const int64_t* words, const PythonTypes& types) : next_(words), types_(types) {}

  py::object read() {
    const Header header = std::bit_cast<Header>(*next_++);
    switch (header.tag) {
      case Tag::Bool:
        return py::bool_(*next_++ != 0);
      case Tag::Int:
        return py::int_(*next_++);
      case Tag::Float:
        return py::float_(std::bit_cast<double>(*next_++));
      case Tag::String: {
        const size_t length = *next_++;
        const auto* text = reinterpret_cast<const char*>(next_);
        next_ += (length + 7) / 8;
        return py::str(text, length);
      }
      case Tag::List: {
        py::tuple items(*next_++);
        for (size_t i = 0; i < items.size(); ++i) items[i] = read();
        return items;
      }
      case Tag::Number:
        return record(types_.number, py::make_tuple(numbers_++, dtype(header), header.wrapped, false));
      case Tag::Tensor: {
        const py::tuple shape = integers(header.rank);
        const py::tuple strides = integers(header.rank);
        return record(types_.spec, py::make_tuple(tensors_++, dtype(header), shape, strides, header.aligned,
                                                  header.small_storage, 0));
      }
      default:  // a device argument can only be the call's own device, so it says no more than None
        return py::none();
    }
  }

 private:
  const int64_t* next_;
  const PythonTypes& types_;
  int tensors_ = 0;
  int numbers_ = 0;

  py::handle dtype(Header header) const { return field(types_.dtypes, static_cast<int>(header.dtype)); }

  py::tuple integers(size_t count) {
    py::tuple values(count);
    for (size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(values.ptr(), i, py::int_(*next_++).release().ptr());
    return values;
  }

  // tuple.__new__(type, fields), which skips the named tuple's Python constructor.
  static py::object record(py::handle type, const py::tuple& fields) {
    PyObject* made =
        PyTuple_Type.tp_new(reinterpret_cast<PyTypeObject*>(type.ptr()), py::make_tuple(fields).ptr(), nullptr);
    if (!made) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(made);
  }
};

class PlanReader {
 public:
  PlanReader(const Call& call, const PythonTypes& types) : call_(call), types_(types), slots_(call.operands.size()) {}

  // `answer` is (Plan, a launcher for each of its launches, whether the op is elementwise).
  void read(py::handle answer, Plan& plan) {
    const py::handle source = field(answer, 0);
    for (const py::handle spec : items(field(source, 0))) plan.buffers.push_back(buffer(spec));
    for (const py::handle bound : items(field(source, 1))) {
      plan.bounds.push_back({number_slot(field(bound, 0)), field(bound, 1).cast<double>(),
                             field(bound, 2).cast<double>(), field(bound, 3).cast<bool>()});
    }
    for (const py::handle item : items(field(source, 2)))
      plan.launches.push_back(launch(item, field(field(answer, 1), plan.launches.size())));
    for (const py::handle item : items(field(source, 3))) plan.results.push_back(result(item));
    plan.elementwise = field(answer, 2).cast<bool>();
  }

 private:
  using Arguments = c10::SmallVector<Argument, 64>;

  const Call& call_;
  const PythonTypes& types_;
  size_t slots_;
  c10::SmallVector<size_t, 8> returned_;

  static uint32_t slot(py::handle record, size_t count) {
    const auto index = field(record, 0).cast<uint32_t>();
    TORCH_CHECK(index < count, "a Tilewright plan names a value that its call does not have");
    return index;
  }
  uint32_t tensor_slot(py::handle spec) const { return slot(spec, slots_); }
  uint32_t number_slot(py::handle number) const { return slot(number, call_.numbers.size()); }

  Buffer buffer(py::handle spec) {
    Buffer buffer{slot(spec, slots_ + 1), types_.scalar_type(field(spec, 1)), {}, {}};
    if (buffer.slot == slots_) ++slots_;
    for (const py::handle size : items(field(spec, 2))) buffer.sizes.push_back(size.cast<int64_t>());
    for (const py::handle stride : items(field(spec, 3))) buffer.strides.push_back(stride.cast<int64_t>());
    return buffer;
  }

  Launch launch(py::handle item, py::handle launcher) const {
    Grid grid{1, 1, 1};
    size_t axis = 0;
    for (const py::handle programs : items(field(item, 1))) grid.at(axis++) = programs.cast<uint32_t>();
    Arguments arguments;
    flatten(field(item, 2), arguments);
    return {launcher.cast<std::shared_ptr<Launcher>>(), grid, {arguments.begin(), arguments.end()}};
  }

  // Whatever is none of these is a constexpr, and is in the binary already.
  void flatten(py::handle value, Arguments& arguments) const {
    if (PyTuple_CheckExact(value.ptr())) {
      for (const py::handle item : items(value)) flatten(item, arguments);
    } else if (PyLong_Check(value.ptr())) {
      arguments.push_back({Argument::Source::Constant, {}, 0, static_cast<uint64_t>(value.cast<int64_t>())});
    } else if (is_a(value, types_.spec)) {
      arguments.push_back({Argument::Source::Pointer, {}, tensor_slot(value), field(value, 6).cast<uint64_t>()});
    } else if (is_a(value, types_.scalar)) {
      arguments.push_back(scalar(field(value, 0), types_.scalar_type(field(value, 1))));
    } else if (is_a(value, types_.multiple)) {
      flatten(field(value, 0), arguments);
    } else if (is_a(value, types_.descriptor)) {
      for (const int address_shape_strides : {0, 1, 2}) flatten(field(value, address_shape_strides), arguments);
    }
  }

  Argument scalar(py::handle source, c10::ScalarType width) const {
    using Source = Argument::Source;
    if (is_a(source, types_.number)) {
      return {field(source, 3).cast<bool>() ? Source::Reciprocal : Source::Number, width, number_slot(source), 0};
    }
    const auto constant =
        PyFloat_Check(source.ptr()) ? c10::Scalar(source.cast<double>()) : c10::Scalar(source.cast<int64_t>());
    return {Source::Constant, {}, 0, to_word(constant, width)};
  }

  // A replay moves each result out, whole.
  size_t result_slot(py::handle spec) {
    const size_t slot = tensor_slot(spec);
    TORCH_CHECK(std::ranges::count(returned_, slot) == 0, "a Tilewright plan returns one tensor twice");
    return returned_.emplace_back(slot);
  }

  Result result(py::handle item) {
    if (item.is_none()) return {{}, false};
    if (PyLong_Check(item.ptr())) return {{}, false, item.cast<int64_t>()};
    if (is_a(item, types_.spec)) return {{result_slot(item)}, false};
    Result list{{}, true};
    for (const py::handle spec : items(item)) list.slots.push_back(result_slot(spec));
    return list;
  }
};

}  // namespace tilewright
