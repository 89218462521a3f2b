// What the common loaders make of each dialect: transformers, vLLM, SGLang and TensorRT-LLM.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "checkpoint/model/families.h"
#include "checkpoint/model/module_rules.h"

namespace blockscale {

// How transformers wants the experts of a family that it reads only as stacks.
struct StackLayout {
  const StackNames* names = nullptr;
  bool transposed = false;   // A stack is [experts, K, N].
  bool interleaves = false;  // Gate and up alternate. Otherwise gate is the first half.
};

// Empty if transformers reads this model's experts one by one.
std::optional<StackLayout> stack_layout(const Config& config);

bool is_gpt_oss(const Config& config);

// Returns a sentence if some loader would accept these modules in this dialect and then compute the wrong thing.
std::optional<std::string> misreading(const Config& config, std::span<const Module> modules, Dialect dialect);

// The dialect that most loaders read rightly, among those that none misreads. The modules' formats must be set.
Dialect default_dialect(const Config& config, std::span<const Module> modules, Format format);

}  // namespace blockscale
