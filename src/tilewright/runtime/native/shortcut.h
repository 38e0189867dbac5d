// Keeps Python's share of a call to one of our own operators small, where no gradient is wanted.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TracerMode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace tilewright {

namespace py = pybind11;

// For an operator that returns only tensors.
class Shortcut {
 public:
  explicit Shortcut(const std::string& name) : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")) {
    for (const c10::Argument& argument : op_.schema().arguments()) names_.emplace_back(argument.name());
  }

  // Takes less time than `torch.ops`, and counts the writes to its arguments for autograd. Without running the call,
  // it returns Ellipsis if a gradient is wanted, or NotImplemented if a mode, a tracer or an unusual type is involved.
  py::object call(const py::tuple& args, py::handle kwargs) const {
    HANDLE_TH_ERRORS
    torch::jit::Stack stack;
    if (is_watched() || !fill(stack, args, kwargs) || any_tensor(stack, has_tangent)) {
      return py::reinterpret_borrow<py::object>(Py_NotImplemented);
    }
    if (any_tensor(stack, needs_gradient)) return py::ellipsis();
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

  // Compiled and exported graphs call through the dispatcher, where the Python autograd kernel would cost microseconds.
  void serve_autograd(const std::string& backend) const {
    const auto key = c10::getAutogradKeyFromBackend(c10::toBackendComponent(c10::parseDispatchKey(backend)));
    new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(  // it lasts as long as the process
        op_.operator_name(), key, c10::KernelFunction::makeFromBoxedFunction<&autograd>(), std::nullopt, nullptr,
        "registered by Tilewright"));
  }

 private:
  const c10::OperatorHandle op_;
  std::vector<py::str> names_;

  static void autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (any_tensor(arguments, needs_gradient) || any_tensor(arguments, has_tangent)) {
      return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);  // the Python kernel
    }
    const at::AutoDispatchBelowAutograd below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

  static bool is_watched() {
    return at::impl::torch_function_mode_enabled() || c10::impl::TorchDispatchModeTLS::any_modes_set() ||
           at::tracer::impl::is_dispatch_enabled();
  }

  static bool needs_gradient(const at::Tensor& x) { return x.requires_grad() && c10::GradMode::is_enabled(); }
  static bool has_tangent(const at::Tensor& x) { return x._fw_grad(/*level=*/0).defined(); }

  static bool any_tensor(c10::ArrayRef<c10::IValue> values, bool (*test)(const at::Tensor&)) {
    return std::any_of(values.begin(), values.end(), [&](const c10::IValue& value) {
      if (value.isList()) return any_tensor(value.toListRef(), test);
      return value.isTensor() && value.toTensor().defined() && test(value.toTensor());
    });
  }

  bool fill(torch::jit::Stack& stack, const py::tuple& args, py::handle kwargs) const {
    const auto& arguments = op_.schema().arguments();
    const size_t keywords = kwargs.is_none() ? 0 : py::len(kwargs);
    size_t unused = args.size() + keywords;
    stack.resize(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      PyObject* given = nullptr;
      if (i < args.size() && !arguments[i].kwarg_only()) {
        given = PyTuple_GET_ITEM(args.ptr(), i);
      } else if (keywords) {
        given = PyDict_GetItem(kwargs.ptr(), names_[i].ptr());
      }
      if (given) {
        --unused;
        if (!convert(given, *arguments[i].real_type(), stack[i])) return false;
      } else if (arguments[i].default_value()) {
        stack[i] = *arguments[i].default_value();
      } else {
        return false;
      }
    }
    return unused == 0;
  }

  static bool convert(PyObject* given, const c10::Type& type, c10::IValue& value) {
    using Kind = c10::TypeKind;
    const Kind kind = type.kind();
    if (kind == Kind::OptionalType) return given == Py_None || convert(given, *type.containedTypes()[0], value);
    if (kind == Kind::TensorType && THPVariable_CheckExact(given)) {
      value = THPVariable_Unpack(given);
    } else if ((kind == Kind::FloatType || kind == Kind::NumberType) && PyFloat_CheckExact(given)) {
      value = PyFloat_AS_DOUBLE(given);
    } else if ((kind == Kind::IntType || kind == Kind::SymIntType || kind == Kind::NumberType) &&
               PyLong_CheckExact(given)) {
      int overflow = 0;
      value = static_cast<int64_t>(PyLong_AsLongLongAndOverflow(given, &overflow));
      return overflow == 0;
    } else if (kind == Kind::BoolType && PyBool_Check(given)) {
      value = given == Py_True;
    } else if (kind == Kind::StringType && PyUnicode_CheckExact(given)) {
      value = py::handle(given).cast<std::string>();
    } else if (kind == Kind::ScalarTypeType && THPDtype_Check(given)) {
      value = reinterpret_cast<THPDtype*>(given)->scalar_type;
    } else if (kind == Kind::ListType && PyList_CheckExact(given)) {
      return convert_list(given, type.containedTypes()[0], value);
    } else {
      return false;
    }
    return true;
  }

  static bool convert_list(py::handle given, const c10::TypePtr& item_type, c10::IValue& value) {
    if (item_type->kind() == c10::TypeKind::SymIntType) return false;  // the dispatcher holds these as plain integers
    c10::impl::GenericList list(item_type);
    for (const py::handle item : py::reinterpret_borrow<py::list>(given)) {
      c10::IValue converted;
      if (!convert(item.ptr(), *item_type, converted)) return false;
      list.push_back(std::move(converted));
    }
    value = std::move(list);
    return true;
  }

  static py::object wrap(const c10::IValue& value) {
    PyObject* tensor = THPVariable_Wrap(value.toTensor());
    if (!tensor) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(tensor);
  }
};

}  // namespace tilewright
