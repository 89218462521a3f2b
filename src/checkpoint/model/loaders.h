// What the common loaders make of each dialect: transformers, vLLM, SGLang and TensorRT-LLM.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "checkpoint/model/families.h"
#include "checkpoint/model/module_rules.h"

namespace blockscale {

// Null if transformers reads this model's experts one by one, or if its family is not known.
const StackLayout* stack_layout(const Config& config);

bool is_gpt_oss(const Config& config);

// Returns a sentence if some loader would accept these modules in this dialect and then compute the wrong thing.
std::optional<std::string> misreading(const Config& config, std::span<const Module> modules, Dialect dialect);

// The dialect that most loaders read rightly, among those that none misreads. The modules' formats must be set.
Dialect default_dialect(const Config& config, std::span<const Module> modules, Format format);

}  // namespace blockscale
