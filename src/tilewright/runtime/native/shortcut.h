// Calls an operator from Python for less than `torch.ops` takes, where no gradient is wanted.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace tilewright {

namespace py = pybind11;

// For an operator that returns only tensors. It also counts the writes to its arguments, for autograd.
class Shortcut {
 public:
  explicit Shortcut(const std::string& name) : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")) {
    for (const c10::Argument& argument : op_.schema().arguments()) {
      const auto optional = argument.type()->cast<c10::OptionalType>();
      slots_.push_back({py::str(argument.name()), (optional ? optional->getElementType() : argument.type())->kind(),
                        optional != nullptr, argument.real_type()->str().starts_with("ScalarType")});
    }
  }

  // NotImplemented leaves the call to `torch.ops`, which takes every type and words the errors.
  py::object call(const py::tuple& args, const py::dict& kwargs) const {
    HANDLE_TH_ERRORS
    torch::jit::Stack stack;
    if (at::impl::torch_function_mode_enabled() || !fill(stack, args, kwargs)) {
      return py::reinterpret_borrow<py::object>(Py_NotImplemented);
    }
    const auto& arguments = op_.schema().arguments();
    for (size_t i = 0; i < stack.size(); ++i) {
      if (arguments[i].alias_info() && stack[i].isTensor()) stack[i].unsafeToTensorImpl()->bump_version();
    }
    {
      const py::gil_scoped_release unlocked;
      const at::AutoDispatchBelowADInplaceOrView no_autograd;
      op_.callBoxed(stack);
    }
    if (stack.empty()) return py::none();
    if (stack[0].isList()) {
      py::list tensors;
      for (const c10::IValue& item : stack[0].toListRef()) tensors.append(wrap(item));
      return tensors;
    }
    if (stack.size() == 1) return wrap(stack[0]);
    py::tuple tensors(stack.size());
    for (size_t i = 0; i < stack.size(); ++i) tensors[i] = wrap(stack[i]);
    return tensors;
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  struct Slot {
    py::str name;
    c10::TypeKind kind;
    bool optional;
    bool is_dtype;  // which the schema holds as an integer
  };

  const c10::OperatorHandle op_;
  std::vector<Slot> slots_;

  bool fill(torch::jit::Stack& stack, const py::tuple& args, const py::dict& kwargs) const {
    const auto& arguments = op_.schema().arguments();
    size_t unused = args.size() + kwargs.size();
    stack.reserve(slots_.size());
    for (size_t i = 0; i < slots_.size(); ++i) {
      const bool by_place = i < args.size() && !arguments[i].kwarg_only();
      PyObject* given = by_place ? PyTuple_GET_ITEM(args.ptr(), i) : PyDict_GetItem(kwargs.ptr(), slots_[i].name.ptr());
      if (given) {
        --unused;
        if (!push(stack, slots_[i], given)) return false;
      } else if (arguments[i].default_value()) {
        stack.push_back(*arguments[i].default_value());
      } else {
        return false;
      }
    }
    return unused == 0;
  }

  static bool push(torch::jit::Stack& stack, const Slot& slot, PyObject* given) {
    using Kind = c10::TypeKind;
    if (slot.kind == Kind::TensorType && THPVariable_CheckExact(given)) {
      const at::Tensor& tensor = THPVariable_Unpack(given);
      if (c10::GradMode::is_enabled() && tensor.requires_grad()) return false;
      stack.emplace_back(tensor);
    } else if (slot.optional && given == Py_None) {
      stack.emplace_back();
    } else if (slot.kind == Kind::FloatType && PyFloat_CheckExact(given)) {
      stack.emplace_back(PyFloat_AS_DOUBLE(given));
    } else if (slot.kind == Kind::BoolType && PyBool_Check(given)) {
      stack.emplace_back(given == Py_True);
    } else if (slot.kind == Kind::StringType && PyUnicode_CheckExact(given)) {
      stack.emplace_back(py::handle(given).cast<std::string>());
    } else if (slot.kind == Kind::IntType && !slot.is_dtype && PyLong_CheckExact(given)) {
      int overflow = 0;
      stack.emplace_back(static_cast<int64_t>(PyLong_AsLongLongAndOverflow(given, &overflow)));
      return overflow == 0;
    } else {
      return false;
    }
    return true;
  }

  static py::object wrap(const c10::IValue& value) {
    PyObject* tensor = THPVariable_Wrap(value.toTensor());
    if (!tensor) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(tensor);
  }
};

}  // namespace tilewright
