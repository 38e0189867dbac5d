// The boxed kernel that stands in the dispatcher for every operator we serve.
#pragma once

#include <ATen/core/stack.h>

#include <map>

#include "ambient.h"
#include "cache.h"
#include "convert.h"
#include "general.h"
#include "observer.h"
#include "registration.h"

namespace tilewright {

class Override;

// Never destroyed: other threads may be inside a kernel while the process exits.
struct State {
  PlanCache plans;
  GeneralPlans general_plans;
  std::atomic<bool> audit{false};  // compare each use of a general plan with the planner's own answer
  const PythonTypes types;
  Observer observer;
  std::atomic<int8_t> switch_position{0};
  std::atomic<bool> batch_invariant{false};
  std::mutex mutex;  // guards each override's registration
  // A hash table of linked lists. A list grows only at its head and under the GIL, so a reader needs no lock.
  std::array<std::atomic<Override*>, 1021> overrides{};

  std::atomic<Override*>& chain(const c10::OperatorHandle& op) {
    return overrides[std::hash<c10::OperatorHandle>()(op) % overrides.size()];
  }

  static State& get() {
    static State& state = *new State;
    return state;
  }
};

// One operator on one type of device. Never destroyed, so it can be removed while a thread is inside it.
class Override {
 public:
  // `declared` is an Op of core/op.py. With `falls_back`, a declined call goes to the kernel beneath ours.
  Override(const std::string& name, const std::string& overload, const std::string& key, py::handle declared,
           py::object planner, py::object generaliser, bool falls_back)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str())),
        key_(c10::parseDispatchKey(key)),
        planner_(std::move(planner)),
        generaliser_(std::move(generaliser)),
        falls_back_(falls_back),
        elementwise_(declared.attr("elementwise").cast<bool>()),
        counts_writes_(declared.attr("counts_writes").cast<bool>()),
        accumulates_(declared.attr("accumulates").cast<bool>()),
        multiplies_matrices_(declared.attr("multiplies_matrices").cast<bool>()),
        convolves_(declared.attr("convolves").cast<bool>() && device_type_ == c10::kCUDA) {
    const py::tuple run_time = declared.attr("run_time_arguments"), sized = declared.attr("size_arguments");
    for (const c10::Argument& argument : op_.schema().arguments()) {
      parameters_.push_back({.run_time = run_time.contains(argument.name()),
                             .written = argument.alias_info() && argument.alias_info()->isWrite(),
                             .sized = sized.contains(argument.name())});
    }
    next_ = State::get().chain(op_);
    State::get().chain(op_) = this;
  }

  void install() {
    using Kernel = c10::KernelFunction;
    const std::lock_guard lock(State::get().mutex);
    registration_.install({Kernel::makeFromBoxedFunction<&enter<0>>(), Kernel::makeFromBoxedFunction<&enter<1>>(),
                           Kernel::makeFromBoxedFunction<&enter<2>>(), Kernel::makeFromBoxedFunction<&enter<3>>()});
  }

  void remove() {
    const std::lock_guard lock(State::get().mutex);
    registration_.remove();
  }

  // Returns (calls that ran, {reason: calls declined}).
  py::tuple counts(bool reset) {
    const auto read = [&](Counter& counter) { return reset ? counter.exchange(0) : counter.load(); };
    py::dict declined;
    for (auto& [reason, counter] : declined_) {
      if (const int64_t calls = read(counter)) declined[py::str(reason)] = calls;
    }
    return py::make_tuple(read(ran_), declined);
  }

 private:
  // The key starts with the override and an Ambient.
  static constexpr size_t kPrefix = 1 + sizeof(Ambient) / sizeof(int64_t);

  const c10::OperatorHandle op_;
  const c10::DispatchKey key_;
  const c10::DeviceType device_type_ = c10::dispatchKeyToDeviceType(key_);
  const py::object planner_, generaliser_;
  const bool falls_back_, elementwise_, counts_writes_, accumulates_, multiplies_matrices_, convolves_;
  std::vector<Parameter> parameters_;
  Override* next_;
  Registration registration_{op_, key_};

  Counter ran_{0};
  std::map<std::string, Counter> declined_;  // grows only under the GIL, and its counters never move
  const std::array<Counter*, 6> counter_of_{  // by Obstacle
      &declined_["its tensors are on different devices"],
      &declined_["a tensor is conjugated, negated, named, a subclass or without memory"],
      &declined_["a number is complex or does not fit int64"],
      &declined_["a number is outside the range that the kernel serves"],
      &declined_["an output overlaps another argument in memory"], nullptr};

  Counter* counter(Obstacle obstacle) const { return counter_of_[static_cast<size_t>(obstacle)]; }

  // The dispatcher's tables are not locked, so a thread that races `install` can see half an entry.
  // A plain function survives that, whereas a functor could be handed another kernel's state.
  template <size_t layer>
  static void enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const c10::DispatchKey key = keys.highestPriorityTypeId();
    Override* found = nullptr;
    for (Override* candidate = State::get().chain(op); candidate; candidate = candidate->next_) {
      if (candidate->op_ == op && (!found || candidate->key_ == key)) found = candidate;
    }
    found->dispatch(layer, keys, *stack);
  }

  void dispatch(size_t layer, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    Counter* declined = nullptr;
    if (registration_.serves(layer) && !Callback::active()) {
      declined = serve(stack);
      (declined ? *declined : ran_).fetch_add(1, std::memory_order_relaxed);
      if (!declined) return;
    }
    TORCH_CHECK_VALUE(falls_back_, op_.schema().name(), " cannot run: ", reason(declined));
    std::unique_lock lock(State::get().mutex);
    const c10::KernelFunction next = registration_.beneath(layer);
    lock.unlock();
    next.callBoxed(op_, keys, &stack);
    if (declined && accumulates_ && State::get().batch_invariant) {
      TORCH_WARN("Tilewright cannot keep ", op_.operator_name(), " batch invariant: PyTorch's kernel ran, because ",
                 reason(declined));
    }
  }

  // Runs the call, or returns the counter of the reason not to.
  Counter* serve(torch::jit::Stack& stack) {
    State& state = State::get();
    KeyedCall call(device_type_);
    call.key.resize(kPrefix, reinterpret_cast<int64_t>(this));
    const c10::IValue* argument = stack.data() + stack.size() - parameters_.size();
    for (const Parameter parameter : parameters_) {
      call.add(*argument++, parameter);
      if (call.obstacle != Obstacle::None) return counter(call.obstacle);
    }
    if (device_type_ != c10::kCPU && !call.device().has_index()) return counter(Obstacle::OtherDevice);
    Ambient ambient{.device_index = call.device().index(),
                    .switch_position = state.switch_position.load(std::memory_order_relaxed)};
    if (multiplies_matrices_) ambient.read_matrix_settings();
    if (convolves_) ambient.tf32 = at::globalContext().allowTF32CuDNN(at::Float32Op::CONV);
    std::memcpy(call.key.data() + 1, &ambient, sizeof ambient);

    PlanCache::Entry plan = plan_for(call, ambient);
    if (plan->declined) return plan->declined;
    if (state.observer.present()) return replay_observed(std::move(plan), call, ambient, stack);
    return replay(std::move(plan), call, ambient, stack);
  }

  PlanCache::Entry plan_for(const KeyedCall& call, const Ambient& ambient) {
    const PlanCache::Key key{call.bytes()};
    PlanCache::Entry plan = State::get().plans.find(key);
    if (!plan) plan = plan_on_miss(call, key, ambient);
    return plan;
  }

  // Where a size depends on the data, the call has a plan for each stage.
  Counter* replay(PlanCache::Entry plan, KeyedCall& call, const Ambient& ambient, torch::jit::Stack& stack) {
    for (; !plan->declined; plan = plan_for(call, ambient)) {
      const Obstacle obstacle = plan->replay(call, stack, parameters_.size());
      if (obstacle != Obstacle::None || !plan->awaited) return counter(obstacle);
    }
    return plan->declined;
  }

  [[gnu::cold]] Counter* replay_observed(PlanCache::Entry plan, KeyedCall& call, const Ambient& ambient,
                                         torch::jit::Stack& stack) {
    const py::gil_scoped_acquire gil;
    const auto arguments = torch::jit::last(stack, parameters_.size());
    const py::object finish =
        State::get().observer.before(c10::toString(op_.operator_name()), device_type_, settings(ambient), arguments);
    Counter* declined = [&] {
      const py::gil_scoped_release no_gil;
      return replay(std::move(plan), call, ambient, stack);
    }();
    if (!declined) Observer::after(finish, torch::jit::last(stack, op_.schema().returns().size()));
    return declined;
  }

  static py::tuple settings(const Ambient& ambient) {
    return py::make_tuple(ambient.device_index, ambient.switch_position,
                          field(State::get().types.dtypes, static_cast<int>(ambient.default_dtype)),
                          ambient.deterministic != 0, ambient.tf32 != 0, py::handle(ambient.scope));
  }

  PlanCache::Entry plan_on_miss(const KeyedCall& call, PlanCache::Key whole, const Ambient& ambient) {
    State& state = State::get();
    const SplitKey key(call, kPrefix);
    const bool may_generalise = call.key.size() <= GeneralPlans::kMaxKeyWords;
    auto [plan, worth_tracing] = may_generalise ? state.general_plans.find(key) : GeneralPlans::Found{};
    const bool is_filled_in = plan != nullptr;
    if (is_filled_in) {
      TORCH_CHECK(!state.audit || plan->does_as(*ask_planner(call, ambient, nullptr)), "a general plan of ",
                  op_.operator_name(), " differs from the exact one");
    } else {
      plan = ask_planner(call, ambient, worth_tracing ? &key : nullptr);
    }
    if (plan->lasting) state.plans.insert(whole, plan, /*is_cheap=*/is_filled_in);
    return plan;
  }

  // With `to_generalise`, it also tries to add a general plan.
  std::shared_ptr<Plan> ask_planner(const KeyedCall& call, const Ambient& ambient, const SplitKey* to_generalise) {
    const c10::DeviceGuard guard(call.device());
    const Callback callback;
    KeyReader reader(call.key.data() + kPrefix, State::get().types);
    py::tuple arguments(parameters_.size());
    for (size_t i = 0; i < parameters_.size(); ++i) arguments[i] = reader.read();
    py::list readings;
    while (reader.position() != call.key.end()) readings.append(reader.read());
    const size_t tensor_count = call.operands.size() - call.adopted.size();
    const py::object answer = planner_(settings(ambient), tensor_count, arguments, readings);
    const py::handle outcome = field(answer, 0), launchers = field(answer, 1);
    const auto plan = read_plan(call, outcome, launchers, Argument::Source::Constant);
    plan->lasting = field(answer, 2).cast<bool>();
    if (!to_generalise || !plan->lasting) return plan;

    const py::object general = generaliser_(settings(ambient), tensor_count, arguments, readings, outcome);
    if (general.is_none()) return plan;
    auto path = std::make_unique<Path>();
    for (const py::handle step : items(field(general, 0))) {
      const auto opcode = static_cast<Instruction::Opcode>(field(step, 0).cast<int32_t>());
      path->steps.push_back({{opcode, field(step, 1).cast<int32_t>(), field(step, 2).cast<int64_t>()}});
    }
    path->plan = read_plan(call, field(general, 1), launchers, Argument::Source::Register);
    State::get().general_plans.insert(*to_generalise, std::move(path), *plan);
    return plan;
  }

  std::shared_ptr<Plan> read_plan(const KeyedCall& call, py::handle outcome, py::handle launchers,
                                  Argument::Source integers) {
    auto plan = std::make_shared<Plan>();
    plan->elementwise = elementwise_;
    plan->counts_writes = counts_writes_;
    if (py::isinstance<py::str>(outcome)) {
      plan->declined = &declined_[outcome.cast<std::string>()];
    } else {
      PlanReader(call, State::get().types, integers).read(outcome, launchers, *plan);
    }
    return plan;
  }

  std::string reason(const Counter* declined) const {
    const py::gil_scoped_acquire gil;
    for (const auto& [reason, counter] : declined_) {
      if (&counter == declined) return reason;
    }
    return "it was called from a planner";
  }
};

}  // namespace tilewright
