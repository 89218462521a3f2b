// Which of a model's modules are quantized, and which share a global scale. The command and Python both ask here.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model/dialects.h"

namespace blockscale {

enum class ModuleKind : uint8_t {
  kLinear,
  kExperts,  // All the routed experts of one layer.
  kOther,    // Any other module with a matrix, such as an embedding.
};

struct Module {
  std::string name;                  // As it is named on disk.
  std::vector<std::string> aliases;  // Its other names, such as the one that transformers gives it in memory.
  ModuleKind kind = ModuleKind::kLinear;
  std::vector<int64_t> inputs;        // The K of each of its matrices.
  std::optional<Format> format;       // Empty unless it is quantized.
  bool ignored = false;               // The caller leaves it alone.
  bool stacked = false;               // transformers reads these experts only as stacks.
  bool stacked_as_in_memory = false;  // The files stacked them under the names that transformers has in memory.
  bool has_tiles = false;             // It is FP8, with more than one scale for a matrix.
  bool converted = false;             // transformers splits, joins or reorders this matrix as it loads.

  bool is_quantized() const { return format.has_value(); }
};

// Why a module is left in plain floats.
enum class Kept : uint8_t {
  kByRule,     // A router, an embedding, a head, another tower, and so on.
  kByBlock,    // K is no multiple of the block.
  kByDialect,  // gpt-oss's dialect holds only experts.
};

// A module is left alone if its name holds one of these.
inline constexpr auto kKeptWords = std::to_array<std::string_view>(
    {"embed", "norm", "router", "lm_head", "relative_attention_bias", "indexer", "compressor"});
// So is every module of a multimodal model's other towers, of what joins them to it, and of its draft heads.
inline constexpr auto kTowerWords =
    std::to_array<std::string_view>({"vision", "visual", "audio", "mtp", "_tower", "projector", "connector", "merge"});

// Returns the first of `words` that `name` holds.
std::optional<std::string_view> word_in(std::string_view name, std::span<const std::string_view> words);

// Whether the model has a vision or an audio tower beside its language model.
bool is_multimodal(const Config& config);

class ModuleRules {
 public:
  ModuleRules(const Config& config, std::span<const Module> modules);

  bool is_kept(const Module& module) const;
  // Whether transformers builds it as part of the language model.
  bool is_in_language_model(std::string_view name) const;
  // Whether it is one of GPT-2's Conv1D layers, whose weight is [K, N].
  bool is_conv1d(std::string_view name) const;
  // Linear layers for which this is the same get one NVFP4 global scale.
  std::string scale_group(std::string_view name, int64_t inputs) const;

 private:
  bool is_kept(std::string_view name) const;

  std::string model_type_;
  std::optional<int64_t> first_draft_layer_;
  bool has_towers_ = false;
  bool has_layers_ = false;
};

struct QuantizationPlan {
  Dialect dialect = Dialect::kModelOpt;
  std::vector<std::optional<Kept>> kept;  // For each module. Empty if it is to be quantized.
};

// Sets the format of each module that is to be quantized, and keeps any that has one. Without a dialect it takes the
// default for this model.
QuantizationPlan plan_quantization(const Config& config, std::span<Module> modules, Format format,
                                   std::optional<Dialect> dialect);

}  // namespace blockscale
