// Shows a handler the calls of a built-in function that pass a tensor, before the function parses them.
//
// PyTorch's argument parser reads a tensor that stands for a Scalar, and so syncs, before the dispatcher
// sees the call. Replacing the function would hide it from all that knows it by identity (torch.compile,
// TorchScript, `with torch.device(...)`), so the function stays, and gains the vectorcall slot that it lacks.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

namespace tilewright {

namespace py = pybind11;

class Redirect {
 public:
  // `handler` returns the result, or NotImplemented to let the function run. None removes it.
  static void set(py::handle function, py::handle tensor_type, py::handle handler) {
    if (!PyCFunction_Check(function.ptr())) return;  // someone else has wrapped it
    vectorcallfunc& slot = reinterpret_cast<PyCFunctionObject*>(function.ptr())->vectorcall;
    if (slot && slot != call) return;
    tensor_type_ = reinterpret_cast<PyTypeObject*>(tensor_type.ptr());
    handlers()[function] = handler;
    slot = handler.is_none() ? nullptr : call;
  }

 private:
  static inline PyTypeObject* tensor_type_ = nullptr;

  static py::dict& handlers() {
    static py::dict& handlers = *new py::dict;
    return handlers;
  }

  static PyObject* call(PyObject* function, PyObject* const* values, size_t flags, PyObject* names) {
    const Py_ssize_t positional = PyVectorcall_NARGS(flags);
    const Py_ssize_t named = names ? PyTuple_GET_SIZE(names) : 0;
    if (std::any_of(values, values + positional + named, [](PyObject* x) { return Py_TYPE(x) == tensor_type_; })) {
      const auto handler = py::reinterpret_borrow<py::object>(PyDict_GetItem(handlers().ptr(), function));
      PyObject* result = PyObject_Vectorcall(handler.ptr(), values, flags, names);
      if (result != Py_NotImplemented) return result;
      Py_DECREF(result);
    }
    const auto args = py::reinterpret_steal<py::object>(PyTuple_New(positional));
    const auto kwargs = py::reinterpret_steal<py::object>(PyDict_New());
    if (!args || !kwargs) return nullptr;
    for (Py_ssize_t i = 0; i < positional; ++i) PyTuple_SET_ITEM(args.ptr(), i, Py_NewRef(values[i]));
    for (Py_ssize_t i = 0; i < named; ++i) {
      if (PyDict_SetItem(kwargs.ptr(), PyTuple_GET_ITEM(names, i), values[positional + i]) < 0) return nullptr;
    }
    return Py_TYPE(function)->tp_call(function, args.ptr(), kwargs.ptr());
  }
};

}  // namespace tilewright
