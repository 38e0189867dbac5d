// The native core's Python module. It knows no operator: it keys calls, caches plans and replays them.
#include <pthread.h>
#include <pybind11/pybind11.h>

#include "override.h"
#include "redirect.h"
#include "shortcut.h"
#include "variant_key.h"

namespace tilewright {
namespace {

template <typename Pointer>
void assign(Pointer& pointer, py::handle address) {
  pointer = reinterpret_cast<Pointer>(address.cast<uintptr_t>());
}

std::shared_ptr<Launcher> cuda_launcher(const py::tuple& entry_points, uintptr_t context, uintptr_t function,
                                        unsigned threads, unsigned shared_bytes, bool dependent,
                                        const py::list& descriptors) {
  CudaDriver driver{};
  assign(driver.launch_kernel, entry_points[0]);
  assign(driver.get_context, entry_points[1]);
  assign(driver.set_context, entry_points[2]);
  assign(driver.error_string, entry_points[3]);
  assign(driver.current_stream, entry_points[4]);
  assign(driver.encode_tensor_map, entry_points[5]);
  std::vector<TensorMapFormat> formats;
  for (const py::handle given : descriptors) {
    formats.push_back({field(given, 0).cast<size_t>(),
                       field(given, 1).cast<int>(),
                       field(given, 2).cast<unsigned>(),
                       field(given, 3).cast<int>(),
                       {}});
    for (const py::handle side : field(given, 4)) formats.back().box.push_back(side.cast<uint32_t>());
    TORCH_CHECK(formats.back().box.size() <= TensorMapFormat::kMaxRank, "a descriptor has too many dimensions");
  }
  return std::make_shared<CudaLauncher>(driver, reinterpret_cast<void*>(context), reinterpret_cast<void*>(function),
                                        threads, shared_bytes, dependent, std::move(formats));
}

Override* make_override(const std::string& name, const std::string& overload, const std::string& key,
                        const py::tuple& run_time, py::object planner, bool elementwise, bool accumulates,
                        bool multiplies_matrices) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  std::vector<Parameter> parameters;
  for (const c10::Argument& argument : op.schema().arguments()) {
    parameters.push_back({.run_time = run_time.contains(argument.name()),
                          .written = argument.alias_info() && argument.alias_info()->isWrite()});
  }
  return new Override(op, c10::parseDispatchKey(key), std::move(parameters), std::move(planner),
                      {elementwise, accumulates, multiplies_matrices});
}

// Takes the package tilewright.core, and returns torch's dtypes in the order of their codes.
py::tuple bind_types(py::handle core) {
  record_class<record::Bound>(core);
  record_class<record::Launch>(core);
  record_class<record::Plan>(core);
  const py::module_ torch = py::module_::import("torch");
  py::list dtypes;
  py::dict codes;
  for (int code = 0; code < static_cast<int>(c10::ScalarType::Undefined); ++code) {
    const std::string name(c10::getDtypeNames(static_cast<c10::ScalarType>(code)).first);
    const py::object dtype = py::getattr(torch, name.c_str(), py::none());
    dtypes.append(dtype);
    codes[dtype] = code;
  }
  State::get().types = {record_class<record::Spec>(core),
                        record_class<record::Number>(core),
                        record_class<record::Scalar>(core),
                        record_class<record::Multiple>(core),
                        record_class<record::Descriptor>(core),
                        py::tuple(dtypes),
                        codes,
                        py::module_::import("sys").attr("intern")("value")};
  return State::get().types.dtypes;
}

// A child must not inherit a lock from a thread that it does not have.
void lock_all() { std::lock(State::get().mutex, State::get().plans.mutex); }
void unlock_all() {
  State::get().plans.mutex.unlock();
  State::get().mutex.unlock();
}

}  // namespace

PYBIND11_MODULE(tilewright_core, module) {
  State::get();
  pthread_atfork(lock_all, unlock_all, unlock_all);

  py::class_<Launcher, std::shared_ptr<Launcher>>(module, "Launcher");
  module.def("cuda_launcher", cuda_launcher);
  module.def("python_launcher", [](py::object callable) -> std::shared_ptr<Launcher> {
    return std::make_shared<PythonLauncher>(std::move(callable));
  });

  py::class_<Override, std::unique_ptr<Override, py::nodelete>>(module, "Override")
      .def(py::init(&make_override))
      .def("install", &Override::install, py::arg("fall_back"))
      .def("remove", &Override::remove)
      .def("counts", &Override::counts);

  py::class_<Shortcut>(module, "Shortcut")
      .def(py::init<std::string>())
      .def("call", &Shortcut::call)
      .def("serve_autograd", &Shortcut::serve_autograd);

  module.def("bind_types", bind_types);
  module.def("variant_key", [](py::handle launch) { return VariantKey(launch, State::get().types).bytes(); });
  module.def("redirect", Redirect::set);
  module.def("set_switch", [](int8_t position, bool batch_invariant) {
    State::get().switch_position = position;
    State::get().batch_invariant = batch_invariant;
  });
  module.def("set_scope", Scope::set);
  module.def("scope", [] { return py::reinterpret_borrow<py::object>(Scope::get()); });
  module.def("set_observer", [](py::object callable) { State::get().observer.set(std::move(callable)); });
  module.def("unobserved", Observer::unobserved);
  module.def("is_wrapped_number", [](const at::Tensor& x) { return x.unsafeGetTensorImpl()->is_wrapped_number(); });
  module.def("plan_count", [] { return State::get().plans.size(); });
  module.def("clear_plans", [] { State::get().plans.clear(); });
  module.attr("plan_capacity") = 2 * PlanCache::kGeneration;
}

}  // namespace tilewright
