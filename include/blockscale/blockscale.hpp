// blockscale for C++17 and later: owners for plans and weights, and exceptions for statuses. blockscale.h documents
// the structs. Their `size` fields, and their pointers to other structs, are filled in here.
#ifndef BLOCKSCALE_BLOCKSCALE_HPP
#define BLOCKSCALE_BLOCKSCALE_HPP

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "blockscale/blockscale.h"

namespace blockscale {
inline namespace v0 {

class Error : public std::runtime_error {
 public:
  Error(blockscale_status status, const char* sentence) : std::runtime_error(sentence), status_(status) {}
  blockscale_status status() const noexcept { return status_; }

 private:
  blockscale_status status_;
};

// A weight matrix [out, in] and its bias, in host memory or on the plan's GPU.
struct Linear {
  blockscale_matrix weight{};
  const float* bias = nullptr;
};

struct Expert {
  Linear gate;  // Left as it is if the experts have no gate.
  Linear up;
  Linear down;
};

struct MatrixBytes {
  int64_t codes = 0;
  int64_t scales = 0;
};

namespace detail {

inline void check(blockscale_status status) {
  if (status != BLOCKSCALE_OK) throw Error(status, blockscale_last_error());
}

template <class Struct>
Struct* sized(Struct& value) {
  value.size = sizeof value;
  return &value;
}

// The result points into `linear`.
inline blockscale_linear view_of(Linear& linear) {
  blockscale_linear view{};
  view.weight = sized(linear.weight);
  view.bias = linear.bias;
  return *sized(view);
}

struct Destroy {
  void operator()(blockscale_plan* plan) const noexcept { blockscale_plan_destroy(plan); }
  void operator()(blockscale_weights* weights) const noexcept { blockscale_weights_destroy(weights); }
  void operator()(blockscale_checkpoint* checkpoint) const noexcept { blockscale_checkpoint_close(checkpoint); }
};

}  // namespace detail

inline std::string_view version() { return blockscale_version(); }
inline int cuda_device_count() { return blockscale_cuda_device_count(); }

inline MatrixBytes matrix_bytes(blockscale_matrix matrix) {
  MatrixBytes bytes;
  detail::check(blockscale_matrix_bytes(detail::sized(matrix), &bytes.codes, &bytes.scales));
  return bytes;
}

inline void quantize(blockscale_matrix output, blockscale_quantize_args args) {
  args.output = detail::sized(output);
  detail::check(blockscale_quantize(detail::sized(args)));
}

inline void dequantize(blockscale_matrix input, blockscale_dequantize_args args) {
  args.input = detail::sized(input);
  detail::check(blockscale_dequantize(detail::sized(args)));
}

inline void route(blockscale_route_args args) { detail::check(blockscale_route(detail::sized(args))); }

using Weights = std::unique_ptr<blockscale_weights, detail::Destroy>;

inline int64_t tag(const Weights& weights) {
  int64_t value = 0;
  detail::check(blockscale_weights_tag(weights.get(), &value));
  return value;
}

inline void unpack(const Weights& weights, int64_t index, blockscale_matrix output, float* bias = nullptr) {
  detail::check(blockscale_weights_unpack(weights.get(), index, detail::sized(output), bias));
}

class Plan {
 public:
  const blockscale_plan* get() const noexcept { return plan_.get(); }

  int64_t packed_bytes() const {
    int64_t bytes = 0;
    detail::check(blockscale_plan_packed_bytes(get(), &bytes));
    return bytes;
  }

  int64_t workspace_bytes(int64_t rows) const {
    int64_t bytes = 0;
    detail::check(blockscale_plan_workspace_bytes(get(), rows, &bytes));
    return bytes;
  }

  std::string_view kernel(const Weights& weights, int64_t rows) const {
    const char* name = nullptr;
    detail::check(blockscale_plan_kernel(get(), weights.get(), rows, &name));
    return name;
  }

  Weights attach(void* storage, int64_t tag) const {
    blockscale_weights* weights = nullptr;
    detail::check(blockscale_weights_attach(get(), storage, tag, &weights));
    return Weights(weights);
  }

 protected:
  template <class Desc>
  Plan(blockscale_status (*make)(const Desc*, blockscale_plan**), Desc desc) {
    blockscale_plan* plan = nullptr;
    detail::check(make(detail::sized(desc), &plan));
    plan_.reset(plan);
  }

 private:
  std::unique_ptr<blockscale_plan, detail::Destroy> plan_;
};

class GemmPlan : public Plan {
 public:
  explicit GemmPlan(const blockscale_gemm_desc& desc) : Plan(blockscale_gemm_plan, desc) {}

  Weights pack(std::vector<Linear> linears, void* storage = nullptr) const {
    std::vector<blockscale_linear> views;
    views.reserve(linears.size());
    for (Linear& linear : linears) views.push_back(detail::view_of(linear));
    blockscale_weights* weights = nullptr;
    detail::check(blockscale_gemm_pack(get(), views.data(), static_cast<int64_t>(views.size()), storage, &weights));
    return Weights(weights);
  }

  void run(const Weights& weights, blockscale_gemm_args args) const {
    args.weights = weights.get();
    detail::check(blockscale_gemm_run(get(), detail::sized(args)));
  }
};

class MoePlan : public Plan {
 public:
  explicit MoePlan(const blockscale_moe_desc& desc) : Plan(blockscale_moe_plan, desc) {}

  // The routed experts, then the shared one if the plan has one.
  Weights pack(std::vector<Expert> experts, void* storage = nullptr) const {
    std::vector<blockscale_linear> linears;
    linears.reserve(3 * experts.size());  // The views point into it.
    std::vector<blockscale_expert> views;
    for (Expert& expert : experts) {
      blockscale_expert& view = *detail::sized(views.emplace_back());
      if (expert.gate.weight.format != 0) view.gate = &linears.emplace_back(detail::view_of(expert.gate));
      view.up = &linears.emplace_back(detail::view_of(expert.up));
      view.down = &linears.emplace_back(detail::view_of(expert.down));
    }
    blockscale_weights* weights = nullptr;
    detail::check(blockscale_moe_pack(get(), views.data(), static_cast<int64_t>(views.size()), storage, &weights));
    return Weights(weights);
  }

  void run(const Weights& weights, blockscale_moe_args args) const {
    args.weights = weights.get();
    detail::check(blockscale_moe_run(get(), detail::sized(args)));
  }
};

class Checkpoint {
 public:
  explicit Checkpoint(const char* path) {
    blockscale_checkpoint* checkpoint = nullptr;
    detail::check(blockscale_checkpoint_open(path, &checkpoint));
    checkpoint_.reset(checkpoint);
  }

  std::vector<const char*> names() const {
    const char* const* next = nullptr;
    detail::check(blockscale_checkpoint_names(checkpoint_.get(), &next));
    std::vector<const char*> all;
    while (*next != nullptr) all.push_back(*next++);
    return all;
  }

  blockscale_stored_weight describe(const char* name) const {
    blockscale_stored_weight weight{};
    detail::check(blockscale_checkpoint_describe(checkpoint_.get(), name, detail::sized(weight)));
    return weight;
  }

  void read(blockscale_matrix output, blockscale_read_args args) const {
    args.output = detail::sized(output);
    detail::check(blockscale_checkpoint_read(checkpoint_.get(), detail::sized(args)));
  }

 private:
  std::unique_ptr<blockscale_checkpoint, detail::Destroy> checkpoint_;
};

}  // namespace v0
}  // namespace blockscale

#endif  // BLOCKSCALE_BLOCKSCALE_HPP
