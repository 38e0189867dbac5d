// The plan cache: bounded, and compared by whole keys.
#pragma once

#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "plan.h"

namespace tilewright {

// An approximate LRU cache in two generations. When the young one is full, it replaces the old one, whose plans are
// dropped. A hit on an old plan moves it to the young generation, and a hit on a young plan does no bookkeeping.
class PlanCache {
 public:
  using Entry = std::shared_ptr<const Plan>;
  static constexpr size_t kGeneration = 16384;

  // `dropped` is declared before the lock so that it is destroyed after the unlock: freeing a plan may take the GIL.
  Entry find(std::string_view key) {
    Generation dropped;
    const std::lock_guard lock(mutex);
    if (const auto hit = young_.find(key); hit != young_.end()) return hit->second;
    const auto node = old_.extract(key);
    if (node.empty()) return nullptr;
    dropped = add(node.mapped());
    return node.mapped();
  }

  void insert(const Entry& plan) {
    Generation dropped;
    const std::lock_guard lock(mutex);
    dropped = add(plan);
  }

  // Whether this key came here lately too. A shape that never repeats is not worth a place.
  bool repeats(std::string_view key) {
    const size_t hash = std::hash<std::string_view>()(key);
    return recent_[hash % recent_.size()].exchange(hash, std::memory_order_relaxed) == hash;
  }

  void clear() {
    Generation dropped[2];
    const std::lock_guard lock(mutex);
    dropped[0].swap(young_);
    dropped[1].swap(old_);
    for (auto& hash : recent_) hash = 0;
  }

  size_t size() {
    const std::lock_guard lock(mutex);
    return young_.size() + old_.size();
  }

  std::mutex mutex;

 private:
  using Generation = std::unordered_map<std::string_view, Entry>;  // a key's bytes belong to its plan
  Generation young_;
  Generation old_;
  std::array<std::atomic<size_t>, 4096> recent_{};

  Generation add(const Entry& plan) {
    Generation dropped;
    if (young_.size() >= kGeneration) dropped = std::exchange(old_, std::exchange(young_, {}));
    young_.emplace(plan->key, plan);
    return dropped;
  }
};

}  // namespace tilewright
