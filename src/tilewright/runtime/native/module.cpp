// The native module. It knows no operator: it builds a key for each call, caches plans and replays them.
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "describe.h"
#include "fingerprint.h"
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
  return std::make_shared<CudaLauncher>(
      CudaDriver(address_of), LoadedKernel{device, context, function, threads, shared_bytes, dependent, formats});
}

// Held across fork(), so that a child never inherits a lock that another thread holds.
void lock_all() { std::lock(State::get().mutex, State::get().plans.mutex, State::get().general_plans.mutex); }
void unlock_all() {
  State::get().general_plans.mutex.unlock();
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
      .def(py::init<std::string, std::string, std::string, py::handle, py::object, py::object, bool>())
      .def("install", &Override::install)
      .def("remove", &Override::remove)
      .def("counts", &Override::counts);

  py::class_<Shortcut>(module, "Shortcut")
      .def(py::init<std::string>())
      .def("call", &Shortcut::call)
      .def("serve_autograd", &Shortcut::serve_autograd);

  static PyMethodDef functions[] = {{"describe", reinterpret_cast<PyCFunction>(describe), METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();

  module.attr("dtypes") = State::get().types.dtypes;
  module.def("variant_key", [](py::handle launch) { return VariantKey(launch, State::get().types).bytes(); });
  module.def("fingerprint", [](py::handle root, py::tuple opened, py::tuple skipped) {
    return Fingerprint(root, opened, skipped).results();
  });
  module.def("hash_layouts", hash_layouts);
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
  module.def("clear_plans", [] { State::get().plans.clear(), State::get().general_plans.clear(); });
  module.def("clear_exact_plans", [] { State::get().plans.clear(); });
  module.def("general_counts", [] { return State::get().general_plans.counts(); });
  module.def("set_audit", [](bool audit) { return State::get().audit.exchange(audit); });
  module.attr("plan_capacity") = 2 * PlanCache::kGeneration;
}

}  // namespace tilewright
