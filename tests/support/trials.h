// A GEMM or a layer with seeded weights, and single calls of it on guarded, poisoned memory.
#pragma once

#include <optional>

#include "ops/gemm.h"
#include "ops/moe.h"
#include "support/seeded.h"
#include "support/tensor.h"

namespace blockscale::test {

// Where a call's arrays lie, and what surrounds them.
struct Surroundings {
  Poison poison = Poison::kNan;
  Placement input;
  Placement output;
  DType ids_dtype = DType::kI32;
};

struct SeededGemm {
  SeededGemm(const Device& device, const GemmDesc& description, Numbers kind, std::string_view kernel = {});

  Values input(int64_t m) { return seeded_input(random, numbers, desc.dtype, m * desc.k); }
  // `sizes` is empty for a dense GEMM, and may be for one group.
  Values expected(const Values& input, const std::vector<int64_t>& sizes = {}) const;
  Values run(const Values& input, const std::vector<int64_t>& sizes = {}, const Surroundings& around = {}) const;

  GemmDesc desc;
  Numbers numbers;
  Random random;
  WeightStore store;
  std::vector<Linear> linears;
  GemmPlan plan;
  PackedWeights weights;
};

struct GemmTrial {
  GemmTrial(const SeededGemm& of, const Values& rows, const std::vector<int64_t>& group_sizes = {},
            const Surroundings& around = {});

  GemmArgs args(void* stream = nullptr) const;
  void enqueue(void* stream = nullptr) const { gemm.plan.run(gemm.weights, args(stream)); }
  // Also checks that nothing but the output and the workspace was written.
  Values result() const;

  const SeededGemm& gemm;
  int64_t m;
  Tensor input;
  Tensor sizes;
  Tensor output;
  GuardedScratch workspace;
};

struct Batch {
  Values input;
  Routing routing;
  Values shared_weights;  // Empty for none.
};

struct SeededMoe {
  SeededMoe(const Device& device, const MoeDesc& description, Numbers kind, std::string_view kernel = {});

  Batch batch(int64_t tokens);
  // The batch cut short, or repeated, to that many tokens.
  Batch resized(const Batch& batch, int64_t tokens) const;
  Values expected(const Batch& batch) const;
  Values run(const Batch& batch, const Surroundings& around = {}) const;

  MoeDesc desc;
  Numbers numbers;
  Random random;
  WeightStore store;
  std::vector<Expert> experts;
  MoePlan plan;
  PackedWeights weights;
};

struct MoeTrial {
  MoeTrial(const SeededMoe& of, const Batch& batch, const Surroundings& around = {});

  void write(const Batch& batch);
  MoeArgs args(void* stream = nullptr) const;
  void enqueue(void* stream = nullptr) const { moe.plan.run(moe.weights, args(stream)); }
  // Also checks that nothing but the output and the workspace was written.
  Values result() const;

  const SeededMoe& moe;
  int64_t tokens;
  DType ids_dtype;
  bool has_shared_weights;
  Tensor input;
  Tensor ids;
  Tensor factors;
  Tensor shared_factors;
  Tensor output;
  GuardedScratch workspace;
};

// Input and output rows so far apart, in one allocation, that the last lie past 2^31 elements and 2^32 bytes.
class FarRows {
 public:
  static constexpr int64_t kRows = 5;
  static constexpr int64_t kStride = (int64_t{1} << 29) + 64;

  // Nothing if the device has too little memory.
  static std::optional<FarRows> make(const Device& device, DType dtype, const Values& input, int64_t output_cols);

  std::byte* input() const { return buffer_.data(); }
  std::byte* output() const { return buffer_.data() + kOutputOffsetBytes; }
  Values result() const;

 private:
  static constexpr int64_t kOutputOffsetBytes = 1 << 16;

  Device device_;
  DType dtype_ = DType::kBf16;
  int64_t output_cols_ = 0;
  Buffer buffer_;
};

}  // namespace blockscale::test
