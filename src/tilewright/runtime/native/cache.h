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
//
// A plan that is cheap to make again starts in a small table of recent plans, where the next one with its index
// replaces it. A new length is used by each layer and then never again, and so does not reach the generations.
class PlanCache {
 public:
  using Entry = std::shared_ptr<const Plan>;
  static constexpr size_t kGeneration = 16384;

  struct Key {
    std::string_view bytes;
    size_t hash = std::hash<std::string_view>()(bytes);

    bool operator==(const Key& other) const { return hash == other.hash && bytes == other.bytes; }
  };

  // `dropped` is declared before the lock so that it is destroyed after the unlock: freeing a plan may take the GIL.
  Entry find(Key key) {
    Generation dropped;
    const std::lock_guard lock(mutex);
    const Recent& recent = recent_[key.hash % recent_.size()];
    if (recent.plan && key == Key{recent.plan->key, recent.hash}) return recent.plan;
    if (const auto hit = young_.find(key); hit != young_.end()) return hit->second;
    const auto node = old_.extract(key);
    if (node.empty()) return nullptr;
    dropped = add(node.mapped(), key.hash);
    return node.mapped();
  }

  // A cheap plan joins the generations when it has to be made a second time.
  void insert(Key key, const std::shared_ptr<Plan>& plan, bool is_cheap) {
    plan->key = key.bytes;
    Generation dropped;
    Recent replaced;
    const std::lock_guard lock(mutex);
    if (is_cheap && std::exchange(made_[key.hash % made_.size()], key.hash) != key.hash) {
      replaced = std::exchange(recent_[key.hash % recent_.size()], {key.hash, plan});
    } else {
      dropped = add(plan, key.hash);
    }
  }

  void clear() {
    Generation dropped[2];
    decltype(recent_) replaced;
    const std::lock_guard lock(mutex);
    dropped[0].swap(young_);
    dropped[1].swap(old_);
    replaced.swap(recent_);
    made_ = {};
  }

  // Of the generations.
  size_t size() {
    const std::lock_guard lock(mutex);
    return young_.size() + old_.size();
  }

  std::mutex mutex;

 private:
  struct Recent {
    size_t hash = 0;
    Entry plan;
  };
  struct Hash {
    size_t operator()(const Key& key) const noexcept { return key.hash; }
  };
  using Generation = std::unordered_map<Key, Entry, Hash>;  // a key's bytes belong to its plan

  Generation young_;
  Generation old_;
  std::array<Recent, 64> recent_;      // few enough that a replaced plan is still in the CPU's cache
  std::array<size_t, 4096> made_ = {};  // the hashes of cheap plans

  Generation add(const Entry& plan, size_t hash) {
    Generation dropped;
    if (young_.size() >= kGeneration) dropped = std::exchange(old_, std::exchange(young_, {}));
    young_.emplace(Key{plan->key, hash}, plan);
    return dropped;
  }
};

}  // namespace tilewright
