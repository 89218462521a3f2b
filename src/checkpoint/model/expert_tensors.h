// Which tensors are which expert's gate, up and down, however they are stored. Found from the headers alone.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "checkpoint/model/layer_names.h"
#include "checkpoint/model/weight.h"

namespace blockscale {

// Some rows of one matrix of a weight, and the same rows of its bias.
struct Projection {
  Weight weight;
  int64_t index = 0;
  RowRange rows;
  const Tensor* bias = nullptr;

  // One value a row. There must be a bias.
  Strided bias_rows() const;
};

using ExpertTensors = std::vector<Projection>;  // The gate if there is one, then up and down.

// The experts of one module.
struct ExpertSet {
  std::string module;                   // What it is called if they are numbered: "model.layers.3.mlp.experts".
  const StackLayout* stored = nullptr;  // Null if they are.
  const StackLayout* wanted = nullptr;  // What transformers reads. Null if it reads them one by one.
  std::vector<ExpertTensors> experts;

  int64_t hidden() const { return experts[0][0].weight.cols; }
  int64_t width() const { return experts[0][0].rows.count; }
};

// Fails unless the tensor is null, or is plain floats of that shape.
void check_shape(const Tensor* tensor, const Shape& wanted);

// Reads one layer's experts, and notes every tensor that it has given a part.
class ExpertReader {
 public:
  ExpertReader(const Shards& shards, const Config& config, std::span<const Declaration> declarations,
               const LayerName& layer);

  const Family& family() const { return family_; }
  int64_t numbered_experts() const { return numbered_experts_; }

  // The routed experts, and then any shared ones that the router weighs too.
  std::vector<ExpertSet> read_sets();
  // These take names in full. `prefix` ends with a dot. With a width of 0, the first matrix's own counts.
  ExpertTensors read_expert(const std::string& prefix, const ExpertNames& names, int64_t width = 0);
  const ExpertNames& names_under(const std::string& prefix);
  Weight take_weight(const std::string& name);
  // Null if there is no such tensor.
  const Tensor* take(const std::string& name);

  bool has_taken(const Tensor* tensor) const { return taken_.contains(tensor); }
  // The scales for quantizing activations.
  const std::vector<const Tensor*>& ignored() const { return ignored_; }

 private:
  const Tensor* take_bias(const Weight& weight);
  Weight take_stack(std::string_view name);
  void note_sizes(const Weight& inward, int64_t width);
  std::vector<ExpertTensors> read_stacks(const StackLayout& layout);
  ExpertTensors read_joined_expert(const std::string& prefix, int64_t width);
  std::vector<ExpertTensors> read_numbered(const std::string& module, int64_t count);

  const Shards& shards_;
  const Config& config_;
  std::span<const Declaration> declarations_;
  const LayerName& layer_;
  int64_t numbered_experts_;  // Counted first, so that a missing one is found in any family.
  const Family& family_;
  const ExpertNames* names_ = kExpertNames.data();  // The last that were seen, to name a missing expert.
  int64_t hidden_ = 0;
  std::optional<bool> has_bias_;
  std::unordered_set<const Tensor*> taken_;
  std::vector<const Tensor*> ignored_;
};

}  // namespace blockscale
