// The native module. It knows no operator: it builds a key for each call, caches plans and replays them.
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "override.h"
#include "redirect.h"
#include "shortcut.h"
#include "variant_key.h"

namespace tilewright {
namespace {

// `address_of` takes the name of an entry point.
std::shared_ptr<Launcher> cuda_launcher(const py::function& address_of, int driver_version, int device,
                                        uintptr_t context, uintptr_t function, unsigned threads, unsigned shared_bytes,
                                        bool dependent, const py::list& descriptors) {
  CudaDriver driver{};
  const auto look_up = [&]<typename Pointer>(Pointer& pointer, const char* name) {
    pointer = reinterpret_cast<Pointer>(address_of(name).cast<uintptr_t>());
  };
  look_up(driver.launch_kernel, "cuLaunchKernelEx");
  look_up(driver.get_context, "cuCtxGetCurrent");
  look_up(driver.set_context, "cuCtxSetCurrent");
  look_up(driver.context_device, "cuCtxGetDevice");
  look_up(driver.error_string, "cuGetErrorString");
  look_up(driver.current_stream, "aoti_torch_get_current_cuda_stream");
  look_up(driver.encode_tensor_map, "cuTensorMapEncodeTiled");
  std::vector<TensorMapFormat> formats;
  for (const py::handle given : descriptors) {
    formats.push_back({.word = given["word"].cast<size_t>(),
                       .dtype = given["dtype"].cast<int>(),
                       .itemsize = given["elem_size"].cast<unsigned>(),
                       .swizzle = given["swizzle"].cast<int>(),
                       .fp4_padded = given["fp4_padded"].cast<bool>(),
                       .driver_version = driver_version,
                       .box = given["block_size"].cast<std::vector<uint32_t>>()});
    TORCH_CHECK(formats.back().box.size() <= TensorMapFormat::kMaxRank, "a descriptor has too many dimensions");
  }
  return std::make_shared<CudaLauncher>(driver, device, reinterpret_cast<void*>(context),
                                        reinterpret_cast<void*>(function), threads, shared_bytes, dependent,
                                        std::move(formats));
}

Override* make_override(const std::string& name, const std::string& overload, const std::string& key,
                        const py::tuple& run_time, py::object planner, bool falls_back, bool elementwise,
                        bool accumulates, bool multiplies_matrices) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  std::vector<Parameter> parameters;
  for (const c10::Argument& argument : op.schema().arguments()) {
    parameters.push_back({.run_time = run_time.contains(argument.name()),
                          .written = argument.alias_info() && argument.alias_info()->isWrite()});
  }
  return new Override(op, c10::parseDispatchKey(key), std::move(parameters), std::move(planner),
                      {falls_back, elementwise, accumulates, multiplies_matrices});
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

// Held across fork(), so that a child never inherits a lock that another thread holds.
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
      .def("install", &Override::install)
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
