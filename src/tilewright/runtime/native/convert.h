// Decodes a key into a planner's arguments, and converts its answer into a replayable plan. Both need the GIL.
#pragma once

#include "plan.h"
#include "records.h"

namespace tilewright {

// A planner's arguments come from the key alone, so a plan cannot depend on anything that the key lacks.
class KeyReader {
 public:
  KeyReader(const int64_t* words, const PythonTypes& types) : next_(words), types_(types) {}

  const int64_t* position() const { return next_; }

  py::object read() {
    const Header header = std::bit_cast<Header>(*next_++);
    switch (header.tag) {
      case Tag::Bool:
        return py::bool_(*next_++ != 0);
      case Tag::Int:
      case Tag::Size:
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
        return make(types_.number, py::make_tuple(numbers_++, dtype(header), header.wrapped, /*inverted=*/false));
      case Tag::Tensor: {
        const py::tuple shape = integers(header.rank);
        const py::tuple strides = integers(header.rank);
        return make(types_.spec, py::make_tuple(tensors_++, dtype(header), shape, strides, header.aligned,
                                                header.small_storage, /*offset=*/0));
      }
      default:  // also for a generator, and for a device, which can only be the call's own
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
  static py::object make(py::handle type, const py::tuple& fields) {
    PyObject* made =
        PyTuple_Type.tp_new(reinterpret_cast<PyTypeObject*>(type.ptr()), py::make_tuple(fields).ptr(), nullptr);
    if (!made) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(made);
  }
};

class PlanReader {
 public:
  // `integers` says what a kernel's integer arguments are: constants, or a general plan's registers.
  PlanReader(const KeyedCall& call, const PythonTypes& types, Argument::Source integers)
      : call_(call), types_(types), integers_(integers), slots_(call.operands.size()) {}

  void read(py::handle source, py::handle launchers, Plan& plan) {
    for (const py::handle spec : items(field(source, record::Plan::buffers))) plan.buffers.push_back(buffer(spec));
    for (const py::handle item : items(field(source, record::Plan::bounds))) plan.bounds.push_back(bound(item));
    for (const py::handle item : items(field(source, record::Plan::launches)))
      plan.launches.push_back(launch(item, field(launchers, plan.launches.size())));
    for (const py::handle item : items(field(source, record::Plan::results))) plan.results.push_back(result(item));
    plan.random_words = field(source, record::Plan::random_words).cast<uint64_t>();
    if (const py::handle awaited = field(source, record::Plan::awaited); !awaited.is_none())
      plan.awaited = pointer(awaited);
  }

 private:
  using Arguments = c10::SmallVector<Argument, 64>;

  const KeyedCall& call_;
  const PythonTypes& types_;
  const Argument::Source integers_;
  size_t slots_;
  c10::SmallVector<size_t, 8> returned_;

  static uint32_t slot(py::handle value, size_t count) {
    const auto index = value.cast<uint32_t>();
    TORCH_CHECK(index < count, "a Tilewright plan names a value that its call does not have");
    return index;
  }
  uint32_t tensor_slot(py::handle spec) const { return slot(field(spec, record::Spec::slot), slots_); }
  uint32_t number_slot(py::handle x) const { return slot(field(x, record::Number::slot), call_.numbers.size()); }

  Buffer buffer(py::handle spec) {
    using record::Spec;
    Buffer buffer{slot(field(spec, Spec::slot), slots_ + 1), types_.scalar_type(field(spec, Spec::dtype)), {}, {}};
    if (buffer.slot == slots_) ++slots_;
    for (const py::handle size : items(field(spec, Spec::shape))) buffer.sizes.push_back(size.cast<int64_t>());
    for (const py::handle stride : items(field(spec, Spec::strides))) buffer.strides.push_back(stride.cast<int64_t>());
    return buffer;
  }

  Bound bound(py::handle item) const {
    using record::Bound;
    return {number_slot(field(item, Bound::number)), field(item, Bound::low).cast<double>(),
            field(item, Bound::high).cast<double>(), field(item, Bound::allow_nonfinite).cast<bool>()};
  }

  Launch launch(py::handle item, py::handle launcher) const {
    Grid grid{1, 1, 1};
    size_t axis = 0;
    for (const py::handle size : items(field(item, record::Launch::grid))) grid.at(axis++) = size.cast<uint32_t>();
    Arguments arguments;
    flatten(field(item, record::Launch::args), arguments);
    return {launcher.cast<std::shared_ptr<Launcher>>(), grid, {arguments.begin(), arguments.end()}};
  }

  // Any other value is None or a constexpr, which is compiled into the binary.
  void flatten(py::handle value, Arguments& arguments) const {
    using record::Descriptor;
    if (PyLong_Check(value.ptr())) {
      arguments.push_back({integers_, {}, 0, static_cast<uint64_t>(value.cast<int64_t>())});
    } else if (is_a(value, types_.spec)) {
      arguments.push_back(pointer(value));
    } else if (is_a(value, types_.scalar)) {
      arguments.push_back(scalar(value));
    } else if (is_a(value, types_.multiple)) {
      flatten(field(value, record::Multiple::value), arguments);
    } else if (is_a(value, types_.descriptor)) {
      for (const size_t part : {Descriptor::base, Descriptor::shape, Descriptor::strides})
        flatten(field(value, part), arguments);
    } else if (PyTuple_Check(value.ptr())) {  // last, because the records above are tuples too
      for (const py::handle item : items(value)) flatten(item, arguments);
    }
  }

  Argument pointer(py::handle spec) const {
    return {Argument::Source::Pointer, {}, tensor_slot(spec), field(spec, record::Spec::offset).cast<uint64_t>()};
  }

  Argument scalar(py::handle item) const {
    using Source = Argument::Source;
    const py::handle source = field(item, record::Scalar::source);
    const c10::ScalarType width = types_.scalar_type(field(item, record::Scalar::dtype));
    if (is_a(source, types_.number)) {
      const bool inverted = field(source, record::Number::inverted).cast<bool>();
      return {inverted ? Source::Reciprocal : Source::Number, width, number_slot(source), 0};
    }
    if (is_a(source, types_.drawn))
      return {Source::Drawn, width, slot(field(source, record::Drawn::part), Reservation().size()), 0};
    const auto constant =
        PyFloat_Check(source.ptr()) ? c10::Scalar(source.cast<double>()) : c10::Scalar(source.cast<int64_t>());
    return {Source::Constant, {}, 0, to_word(constant, width)};
  }

  // A replay moves each result out of its slot, so a slot can be returned only once.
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
