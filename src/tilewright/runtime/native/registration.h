// Our kernel's place among those that other libraries register for the same operator and dispatch key.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>

namespace tilewright {

// PyTorch lists each key's kernels, newest first, but its public interface gives only the first, as a handle that
// breaks when that kernel is removed. An explicit instantiation may name the private members that hold the list.
const auto& kernels_by_key(const c10::OperatorHandle& op);

template <auto definition, auto kernels>
struct KernelLists {
  friend const auto& kernels_by_key(const c10::OperatorHandle& op) { return (op.*definition)->op.*kernels; }
};
template struct KernelLists<&c10::OperatorHandle::operatorDef_, &c10::impl::OperatorEntry::kernels_>;

// A library that registers after us may hold our kernel as its fallback, and would break if we removed it. Such a
// layer stays in the list and passes every call down, and the next `install` puts a new layer on top.
// The caller serialises everything but `serves`.
class Registration {
 public:
  static constexpr size_t kLayers = 4;
  using Kernels = std::array<c10::KernelFunction, kLayers>;  // each tells `serves` and `beneath` which layer it is

  Registration(c10::OperatorHandle op, c10::DispatchKey key) : op_(std::move(op)), key_(key) {}

  bool serves(size_t layer) const { return serving_.load(std::memory_order_relaxed) == layer; }

  void install(const Kernels& kernels) {
    if (!serves(kNone)) return;
    remove();
    const size_t layer = layer_of(nullptr);
    serving_ = std::min(layer, kLayers - 1);  // if every layer is pinned, the last one gets what is passed down to it
    if (layer == kNone) return;
    struct Silent final : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } silent;
    const c10::WarningUtils::WarningHandlerGuard no_override_warning(&silent);
    handles_[layer] = c10::Dispatcher::singleton().registerImpl(op_.operator_name(), key_, kernels[layer], std::nullopt,
                                                                nullptr, "registered by Tilewright");
    entries_[layer] = &listed(key_).front();
  }

  void remove() {
    serving_ = kNone;
    while (!listed(key_).empty()) {
      const size_t layer = layer_of(&listed(key_).front());
      if (layer == kNone) return;
      handles_[layer].reset();
      entries_[layer] = nullptr;
    }
  }

  // The kernel that would run now if this layer and those above it were absent.
  c10::KernelFunction beneath(size_t layer) const {
    using enum c10::DispatchKey;
    bool below = !entries_[layer];  // it may have been removed since this call entered it
    for (const Entry& entry : listed(key_)) {
      if (below && layer_of(&entry) == kNone) return entry.kernel;
      below |= &entry == entries_[layer];
    }
    for (const auto alias : {CompositeExplicitAutogradNonFunctional, CompositeExplicitAutograd}) {
      if (!listed(alias).empty()) return listed(alias).front().kernel;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(false, op_.operator_name(), " has no other ", key_, " kernel to take this call");
  }

 private:
  using Entry = c10::impl::AnnotatedKernel;
  static constexpr size_t kNone = kLayers;

  const c10::OperatorHandle op_;
  const c10::DispatchKey key_;
  std::atomic<size_t> serving_{kNone};
  std::array<const Entry*, kLayers> entries_{};
  std::array<std::optional<c10::RegistrationHandleRAII>, kLayers> handles_;

  size_t layer_of(const Entry* entry) const { return std::ranges::find(entries_, entry) - entries_.begin(); }

  const std::list<Entry>& listed(c10::DispatchKey key) const {
    static const std::list<Entry> none;
    const auto found = kernels_by_key(op_).find(key);
    return found == kernels_by_key(op_).end() ? none : found->second;
  }
};

}  // namespace tilewright
