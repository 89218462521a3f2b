// Seeded layers on one kernel, and how close each kind must come to the reference.
#pragma once

#include <optional>

#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {

// With alpha 0 the sigmoid is exactly a half.
inline constexpr ExpertActivation kBilinear{.alpha = 0};
// gpt-oss's form, with a limit that a third of the seeded values pass.
inline constexpr ExpertActivation kClamped{.alpha = 1.702F, .limit = 1, .up_offset = 1};

class Moe : public KernelTest {
 protected:
  // Nothing if the kernel turns the shape down.
  std::optional<SeededMoe> make(const MoeShape& shape, Numbers numbers, const ExpertActivation& activation,
                                bool has_bias) const {
    return make({format(), dtype(), shape, activation, has_bias, input_quant()}, numbers);
  }
  std::optional<SeededMoe> make(MoeDesc desc, Numbers numbers) const {
    // They differ, and are no powers of two. With two significant bits, 16-bit kernels still round nothing.
    desc.static_scales = {.input = 0x1.8p-7F, .hidden = 0x1.8p-5F};
    if (refuses(problem_of(desc))) return std::nullopt;
    std::optional<SeededMoe> moe(std::in_place, device(), desc, numbers, GetParam().kernel);
    if (on_fp8_cores() && numbers == Numbers::kTrained) thin_first_product(*moe);  // They truncate long sums.
    return moe;
  }
  // Makes the first product's sums exact. Otherwise their last bits can move a quantized hidden value by a whole step.
  static void thin_first_product(SeededMoe& moe) {
    for (Expert& expert : moe.experts) {
      for (Linear* linear : {&expert.gate, &expert.up}) {
        const ScaledMatrix& weight = linear->weight;
        if (weight.rows == 0) continue;
        *linear =
            moe.store.seeded(moe.random, Numbers::kSparse, weight.format, weight.rows, weight.cols, moe.desc.has_bias);
      }
    }
    moe.weights = moe.plan.pack(moe.experts);
  }
  auto make_exact(const MoeShape& shape, bool has_bias = true) const {
    // With scales by block nothing is exact, and small integers would sit on the ties of the rounding.
    const bool exact = input_quant() == InputQuant::kAsGiven || input_quant() == InputQuant::kFp8;
    auto moe = make(shape, exact ? Numbers::kSparse : Numbers::kTrained, kBilinear, has_bias);
    if (moe && !exact && GetParam().gpu) thin_first_product(*moe);
    return moe;
  }
  auto make_trained(const MoeShape& shape) const { return make(shape, Numbers::kTrained, kClamped, true); }

  static testing::AssertionResult matches(const SeededMoe& moe, const Values& got, const Values& want) {
    const MoeShape& shape = moe.desc.shape;
    const auto compare = moe.numbers == Numbers::kTrained ? close_layer : same_when_rounded;
    // The last bit of a sum can move one of the down product's 8-bit inputs by a step, which is BF16's own size.
    // So is what the FP8 tensor cores truncate.
    const bool coarse = input_quant() == InputQuant::kInt8 || (on_fp8_cores() && moe.numbers == Numbers::kTrained);
    return compare(got, want, shape.hidden, coarse ? DType::kBf16 : dtype())
           << "\n  tokens = " << std::ssize(got) / shape.hidden << ", experts = " << shape.experts
           << ", top-k = " << shape.top_k << ", hidden = " << shape.hidden << ", intermediate = " << shape.intermediate
           << ", shared = " << shape.shared_intermediate;
  }

  static testing::AssertionResult is_right(const SeededMoe& moe, const Batch& batch, const Surroundings& around = {}) {
    return matches(moe, moe.run(batch, around), moe.expected(batch));
  }

  // The reference computes `period` tokens, and the batch repeats them.
  static testing::AssertionResult is_right_repeated(SeededMoe& moe, int64_t period, int64_t tokens) {
    const Batch pattern = moe.batch(period);
    return matches(moe, moe.run(moe.resized(pattern, tokens)),
                   repeated(moe.expected(pattern), tokens * moe.desc.shape.hidden));
  }
};

}  // namespace blockscale::test
