// The families of MoE models: what a feed-forward layer of each computes, and how transformers stores its experts.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "base/enum_set.h"
#include "checkpoint/model/config.h"
#include "formats/layer.h"

namespace blockscale {

// All of a layer's experts in a few tensors. The names follow the layer's prefix.
struct StackLayout {
  std::string_view gate_up;  // Empty if gate and up have a stack each, or if there is no gate.
  std::string_view gate;
  std::string_view up;
  std::string_view down;
  bool transposed = false;   // A stack is [experts, K, N].
  bool interleaves = false;  // In `gate_up`, even rows are gate and odd rows up. Otherwise gate is the first half.

  constexpr std::array<std::string_view, 4> names() const { return {gate_up, gate, up, down}; }
};

inline constexpr StackLayout kUsualStacks{.gate_up = "experts.gate_up_proj", .down = "experts.down_proj"};
inline constexpr StackLayout kUngatedStacks{.up = "experts.up_proj", .down = "experts.down_proj"};
inline constexpr StackLayout kUsualSharedStacks{
    .gate = "shared_experts.gate_proj", .up = "shared_experts.up_proj", .down = "shared_experts.down_proj"};
inline constexpr StackLayout kGptOssStacks{
    .gate_up = "experts.gate_up_proj", .down = "experts.down_proj", .transposed = true, .interleaves = true};
inline constexpr StackLayout kGraniteStacks{.gate_up = "input_linear.weight", .down = "output_linear.weight"};

enum class SharedKind : uint8_t {
  kNone,
  kCounted,  // It is as wide as the config's count of shared experts says, which may be 0.
  kOwnWidth,
  kGated,   // The sigmoid of one more logit weighs it.
  kRouted,  // There are several, which the router weighs together with the chosen experts.
};

// What a family has beyond its defaults.
enum class Trait : uint8_t {
  kReadsRenormalize,  // For these four, the config says.
  kReadsGroups,
  kReadsScaling,
  kReadsLimitOfEachLayer,
  kChoiceBias,
  kBiases,           // On the router and on every expert.
  kOnlyRoutedClamp,  // The limit is not for the shared expert, nor for dense layers.
  kConverted,   // transformers splits, joins or reorders some matrices as it loads, and not their scales with them.
  kOwnExperts,  // Its experts compute more than a layer of ours can.
};

struct Family {
  std::string_view model_types;  // With spaces between them. Each also stands for itself with "_text".
  // Empty if the layer's router, or what surrounds its experts, is the model's own. Then only the experts are run.
  std::optional<Router> router;
  EnumSet<Trait> traits;
  SharedKind shared = SharedKind::kNone;
  ExpertActivation activation;
  std::string_view width_key = "moe_intermediate_size";
  const StackLayout* stacks = nullptr;  // Null if transformers reads the experts one by one.
  const StackLayout* shared_stacks = nullptr;

  // Without a model_type, a layer is of the first family for which some tensor starts with one of these.
  std::array<std::string_view, 4> markers;
  bool markers_are_unique = false;  // If not, other models have such names but route differently.

  constexpr std::string_view name() const { return model_types.substr(0, model_types.find(' ')); }
  constexpr bool has(Trait trait) const { return traits.contains(trait); }
};

// How transformers holds a family's routed experts, or its stack of shared ones. Exporters write these names too.
constexpr const StackLayout& stacks_in_memory(const Family& family, bool shared) {
  if (shared) return kUsualSharedStacks;
  return family.activation.gated ? kUsualStacks : kUngatedStacks;
}

// The gated MLP of any other model.
inline constexpr Family kDenseFamily{.model_types = "dense"};

std::span<const Family> families();

// A config with this key has no family, though its type may have a family's name, as GGUF's architectures can.
inline constexpr std::string_view kOfNoFamily = "blockscale.no_family";

// By the language model's type, or else the whole model's. Null if it is neither's.
const Family* family_of(const Config& config);

}  // namespace blockscale
