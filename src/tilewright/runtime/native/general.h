// General plans: plans whose integers are expressions of a call's sizes, with guards. runtime/general.py makes them.
#pragma once

#include <mutex>
#include <unordered_map>

#include "plan.h"

namespace tilewright {

using Registers = c10::SmallVector<int64_t, 512>;

// A call's key in two parts: the sizes, strides and SymInts, and the rest, which names its class of calls.
struct SplitKey {
  c10::SmallVector<int64_t, 64> fixed, inputs;

  SplitKey(const KeyedCall& call, size_t prefix) : fixed(call.key.begin(), call.key.begin() + prefix) {
    for (const int64_t* word = call.key.begin() + prefix; word != call.key.end();) {
      const Header header = std::bit_cast<Header>(*word);
      fixed.push_back(*word++);
      const bool varies = header.tag == Tag::Tensor || header.tag == Tag::Size;
      const size_t count = payload_words(header, word);
      (varies ? inputs : fixed).append(word, word + count);
      word += count;
    }
  }

  std::string_view bytes() const { return {reinterpret_cast<const char*>(fixed.data()), fixed.size_in_bytes()}; }

 private:
  static size_t payload_words(Header header, const int64_t* payload) {
    if (header.tag == Tag::Tensor) return 2 * header.rank;
    if (header.tag == Tag::String) return 1 + (*payload + 7) / 8;
    return header.tag != Tag::None && header.tag != Tag::Number && header.tag != Tag::Device;
  }
};

struct Instruction {
  // As in core/sizes.py.
  enum class Opcode : int32_t {
    Input, Constant, Guard, Add, Subtract, Multiply, FloorDivide, Modulo, BitOr, Minimum, Less, Equal, BitLength,
    FitsInt32, Float32Ratio, Float64Ratio
  } opcode;
  int32_t a;
  int64_t b;

  bool operator==(const Instruction&) const = default;

  // Returns false if a guard fails, or if Python's unbounded integers would give another result.
  bool run(const int64_t* inputs, const int64_t* registers, int64_t& result) const {
    if (opcode == Opcode::Input) return result = inputs[a], true;
    if (opcode == Opcode::Constant) return result = b, true;
    if (opcode == Opcode::Guard) return registers[a] == b;
    const int64_t x = registers[a], y = registers[b];
    switch (opcode) {
      case Opcode::Add:
        return !__builtin_add_overflow(x, y, &result);
      case Opcode::Subtract:
        return !__builtin_sub_overflow(x, y, &result);
      case Opcode::Multiply:
        return !__builtin_mul_overflow(x, y, &result);
      case Opcode::FloorDivide:
      case Opcode::Modulo: {
        if (y == 0 || x == INT64_MIN) return false;
        const bool rounds_down = x % y != 0 && (x < 0) != (y < 0);
        return result = opcode == Opcode::Modulo ? x % y + rounds_down * y : x / y - rounds_down, true;
      }
      case Opcode::BitOr:
        return result = x | y, true;
      case Opcode::Minimum:
        return result = std::min(x, y), true;
      case Opcode::Less:
        return result = x < y, true;
      case Opcode::Equal:
        return result = x == y, true;
      case Opcode::BitLength:
        return result = std::bit_width(x < 0 ? -static_cast<uint64_t>(x) : x), true;
      case Opcode::FitsInt32:
        return result = x == static_cast<int32_t>(x), true;
      default: {
        constexpr int64_t kExact = int64_t{1} << 53;  // in a double
        if (y == 0 || std::max(x, y) > kExact || std::min(x, y) < -kExact) return false;
        const c10::ScalarType width = opcode == Opcode::Float32Ratio ? c10::kFloat : c10::kDouble;
        return result = to_word(static_cast<double>(x) / y, width), true;
      }
    }
  }
};

// One path through a planner. Where two paths of a class part, they have the same guard with different values.
struct Path {
  struct Step {
    Instruction instruction;
    Path* otherwise = nullptr;  // goes on from this step, if its guard fails
  };
  std::vector<Step> steps;
  std::shared_ptr<const Plan> plan;  // each of its integers is a register

  // Returns the path that serves the inputs, or null.
  const Path* follow(const int64_t* inputs, Registers& registers) const {
    const Path* path = this;
    registers.resize_for_overwrite(steps.size());
    for (size_t i = 0; i < path->steps.size();) {
      const Step& step = path->steps[i];
      if (step.instruction.run(inputs, registers.data(), registers[i])) {
        ++i;
      } else if ((path = step.otherwise)) {
        registers.resize_for_overwrite(path->steps.size());
      } else {
        return nullptr;
      }
    }
    return path;
  }
};

inline std::shared_ptr<Plan> filled_in(const Plan& general, const Registers& registers) {
  auto plan = std::make_shared<Plan>(general);
  if (plan->declined) return plan;  // it names no register
  for (Buffer& buffer : plan->buffers) {
    for (int64_t& size : buffer.sizes) size = registers[size];
    for (int64_t& stride : buffer.strides) stride = registers[stride];
  }
  for (Launch& launch : plan->launches) {
    for (uint32_t& size : launch.grid) size = registers[size];
    for (Argument& argument : launch.arguments) {
      using Source = Argument::Source;
      if (argument.source == Source::Register || argument.source == Source::Pointer)
        argument.word = registers[argument.word];
      if (argument.source == Source::Register) argument.source = Source::Constant;
    }
  }
  for (Result& result : plan->results) {
    if (result.integer) result.integer = registers[*result.integer];
  }
  plan->random_words = registers[plan->random_words];
  if (plan->awaited) plan->awaited->word = registers[plan->awaited->word];
  return plan;
}

// Bounded: when it is full, it starts again from nothing.
class GeneralPlans {
 public:
  static constexpr size_t kMaxKeyWords = 256;  // longer calls, such as an optimizer's, keep their shapes

  struct Found {
    std::shared_ptr<Plan> plan;
    bool worth_tracing = false;
  };

  // Whatever is dropped is destroyed after the unlock, because freeing a plan may take the GIL.
  Found find(const SplitKey& key) {
    Classes dropped;
    Registers registers;
    std::unique_lock lock(mutex);
    const auto known = classes_.find(key.bytes());
    if (known == classes_.end()) {  // a class whose shape never changes is never traced
      if ((weight_ += kClassWeight) > kMaxWeight) weight_ = 0, dropped.swap(classes_);
      classes_[std::string(key.bytes())];
      return {};
    }
    Class& calls = known->second;
    const Path* path = calls.paths.empty() ? nullptr : calls.paths[0]->follow(key.inputs.data(), registers);
    if (!path) return {nullptr, calls.earns_a_trace()};
    ++calls.credit, ++hits_;
    const auto general = path->plan;
    lock.unlock();
    return {filled_in(*general, registers)};
  }

  // Keeps the path if it gives the exact plan for its own call, and agrees with the others up to where it parts.
  void insert(const SplitKey& key, std::unique_ptr<Path> path, const Plan& exact) {
    Registers registers;
    if (!path->follow(key.inputs.data(), registers) || !filled_in(*path->plan, registers)->does_as(exact)) return;
    Classes dropped;
    const std::lock_guard lock(mutex);
    if ((weight_ += path->steps.size() + kClassWeight) > kMaxWeight) weight_ = 0, dropped.swap(classes_);
    auto& paths = classes_[std::string(key.bytes())].paths;
    if (!paths.empty() && !branch(*paths[0], *path)) return;
    paths.push_back(std::move(path));
    ++traces_;
  }

  void clear() {
    Classes dropped;
    const std::lock_guard lock(mutex);
    weight_ = 0, dropped.swap(classes_);
  }

  // The paths that were kept and the calls that they served, since the process started.
  std::pair<int64_t, int64_t> counts() {
    const std::lock_guard lock(mutex);
    return {traces_, hits_};
  }

  std::mutex mutex;

 private:
  static constexpr size_t kMaxWeight = 1 << 19, kClassWeight = 64;  // in steps, of 24 bytes

  struct Class {
    // A trace costs about ten plans. Hits and misses earn credit, so a class that guards its every size is seldom
    // traced, and one that only has many paths soon has them all.
    static constexpr int64_t kHitsPerTrace = 4, kMissesPerTrace = 32, kFirstTraces = 32;
    std::vector<std::unique_ptr<Path>> paths;
    int64_t credit = kFirstTraces * kHitsPerTrace, misses = 0;

    bool earns_a_trace() {
      if (credit < kHitsPerTrace) return ++misses % kMissesPerTrace == 0;
      return credit -= kHitsPerTrace, true;
    }
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Classes = std::unordered_map<std::string, Class, Hash, std::equal_to<>>;

  Classes classes_;
  size_t weight_ = 0;
  int64_t traces_ = 0, hits_ = 0;

  static bool branch(Path& root, Path& added) {
    Path* path = &root;
    for (size_t i = 0; i < std::min(path->steps.size(), added.steps.size());) {
      Path::Step& step = path->steps[i];
      const Instruction &old = step.instruction, &given = added.steps[i].instruction;
      if (old == given) {
        ++i;
      } else if (old.opcode != Instruction::Opcode::Guard || given.opcode != old.opcode || given.a != old.a) {
        break;
      } else if (step.otherwise) {
        path = step.otherwise;
      } else {
        return step.otherwise = &added, true;
      }
    }
    return false;
  }
};

}  // namespace tilewright
