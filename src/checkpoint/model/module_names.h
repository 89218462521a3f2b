// The parts of a module's dotted name, such as "model.layers.3.mlp.experts.7.up_proj".
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace blockscale {

// Returns "a.b" for "a.b.weight", "" for "weight", and nothing for any other tensor.
std::optional<std::string_view> module_of(std::string_view tensor_name);

// The last part, and all that comes before its dot.
std::string_view own_name(std::string_view module);
std::string_view parent_name(std::string_view module);

// A part that is a whole number, and the text on either side of it without the dots.
struct NumberedPart {
  std::string_view before;
  int64_t number = 0;
  std::string_view after;
};

// The first such part, which in a model is the layer's number.
std::optional<NumberedPart> layer_part(std::string_view name);
// The one that follows "experts" or "shared_experts". Its `before` is then the module that holds all the layer's
// experts.
std::optional<NumberedPart> expert_part(std::string_view name);

}  // namespace blockscale
