// Every packing in the registry. The host can run the rules of a GPU's, so they are tested without one.
#include <algorithm>

#include "kernels/cuda/weights/odd_rows.h"
#include "ops/group.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/seeded.h"
#include "support/tensor.h"

namespace blockscale::test {
namespace {

struct PackingCase {
  const Packing* packing;
  Format format;
  DType dtype;

  bool operator==(const PackingCase&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const PackingCase& self) {
    return out << self.packing->name << "_with_" << name_of(self.format) << '_' << name_of(self.dtype);
  }
};

std::vector<PackingCase> packing_cases() {
  std::vector<PackingCase> cases;
  for (const Op op : {Op::kGemm, Op::kMoe}) {
    for (const KernelCase& forced : forced_cases(op)) {
      for (const Verdict& verdict : select({.op = op, .m = 1, .n = 32, .k = 32, .top_k = 1}, cpu_device()).verdicts) {
        if (verdict.name != forced.kernel) continue;
        for (const Packing* packing : {verdict.kernel->packing, verdict.kernel->packing->with_odd_rows}) {
          const PackingCase found{packing, forced.format, forced.dtype};
          if (packing != nullptr && std::ranges::find(cases, found) == cases.end()) cases.push_back(found);
        }
      }
    }
  }
  return cases;
}

class Packings : public testing::TestWithParam<PackingCase> {
 protected:
  static const Packing& packing() { return *GetParam().packing; }
  static Format format() { return GetParam().format; }
  static GroupShape shape(int64_t rows, int64_t k, bool has_bias = false, bool gated = false) {
    return {format(), GetParam().dtype, rows, k, has_bias, gated};
  }

  // Without the global scale, as Packing::unpack gives them.
  static Values source_values(const Linear& linear) {
    ScaledMatrix matrix = linear.weight;
    matrix.global_scale = {};
    return reference::dequantize(matrix, packing().rounding);
  }

  bool holds(const Group& group) {
    return packing().holds_exactly == nullptr || packing().holds_exactly(group.shape(), group.source(untiled_));
  }

  // Packs over two kinds of poison, which must leave no trace. Checks that the source's bytes come back too.
  Values round_trip(const Group& group) {
    const GroupShape& shape = group.shape();
    const int64_t bytes = packing().group_bytes(shape);
    EXPECT_EQ(bytes % 128, 0);
    const std::array<GuardedScratch, 2> copies{
        {{cpu_device(), bytes, Poison::kNan}, {cpu_device(), bytes, Poison::kZeros}}};
    for (const GuardedScratch& copy : copies) {
      packing().pack(shape, group.source(untiled_), copy.data());
      copy.expect_guards_intact("the group");
    }
    const std::byte* packed = copies[0].data();
    EXPECT_EQ(std::mismatch(packed, packed + bytes, copies[1].data()).first - packed, bytes) << "an unwritten byte";
    Values values;
    for (int64_t at = 0; at < shape.rows * shape.k; ++at) {
      values.push_back(packing().unpack(shape, packed, at / shape.k, at % shape.k));
    }
    expect_restored(shape, group.source(untiled_), packed);
    return values;
  }

  static void expect_restored(const GroupShape& shape, const GroupSource& source, const std::byte* packed) {
    ASSERT_NE(packing().restore_row, nullptr);
    const int block = block_size(shape.format);
    std::vector<uint8_t> codes(code_bytes(shape.format, shape.k));
    std::vector<uint8_t> scales(shape.k / block * bytes_per_scale(shape.format));
    for (int64_t row = 0; row < shape.rows; ++row) {
      const RowTerms terms = packing().restore_row(shape, packed, row, codes.data(), scales.data());
      ASSERT_EQ(terms.multiplier, source.global_scale(row).multiplier()) << "row " << row;
      ASSERT_EQ(terms.bias, source.bias(row)) << "row " << row;
      for (int64_t col = 0; col < shape.k; ++col) {
        const auto bytes_and_value = [&](const uint8_t* row_codes, const uint8_t* row_scales) {
          const auto code = code_at(row_codes, col, shape.format);
          const float scale = scale_in_row(shape.format, row_scales, col / block);
          const uint32_t bits = has_float_scales(shape.format) ? float_bits(scale) : row_scales[col / block];
          return std::pair{std::pair{code, bits}, double{decode(code, element_of(shape.format))} * scale};
        };
        const auto [got, got_value] = bytes_and_value(codes.data(), scales.data());
        const auto [want, want_value] = bytes_and_value(source.codes(row), source.scales(row));
        ASSERT_TRUE(got == want || (got_value == 0 && want_value == 0)) << "row " << row << ", column " << col;
      }
    }
  }

  Random random{1};
  WeightStore store;

 private:
  std::vector<uint8_t> untiled_;
};

TEST_P(Packings, UnpackToTheSourcesValues) {
  for (const auto& [rows, blocks] : {std::pair{1, 1}, {2, 3}, {17, 5}, {64, 8}, {131, 9}, {258, 2}}) {
    const int64_t k = blocks * block_size(format());
    const Linear linear = store.seeded(random, Numbers::kTrained, format(), rows, k, rows % 2 == 1);
    const Group group = Group::plain(shape(rows, k, rows % 2 == 1), linear);
    ASSERT_TRUE(holds(group));
    ASSERT_TRUE(same_values(round_trip(group), source_values(linear), k));
  }
}

TEST_P(Packings, InterleaveGateAndUp) {
  const Expert expert = store.seeded_expert(random, Numbers::kTrained, format(), 160, 96, true);
  const std::array halves{source_values(expert.gate), source_values(expert.up)};
  Values want;
  for (int64_t row = 0; row < 192; ++row) {
    const auto first = halves[row % 2].begin() + row / 2 * 160;
    want.insert(want.end(), first, first + 160);
  }
  EXPECT_TRUE(same_values(round_trip(Group::gated(shape(192, 160, true, true), expert.gate, expert.up)), want, 160));
}

TEST_P(Packings, HoldWhatTheyClaimTo) {
  int held = 0;
  // A float scale of NaN is refused before it comes to a packing.
  for (uint32_t byte = 0; byte < (has_float_scales(format()) ? kE8m0Nan : 256); ++byte) {
    for (const auto& [anchored, with_nans] : {std::pair{false, false}, {true, false}, {false, true}}) {
      const Linear linear = every_code(store, format(), byte, anchored, with_nans);
      const Group group = Group::plain(shape(linear.weight.rows, linear.weight.cols), linear);
      if (!holds(group)) continue;
      ++held;
      ASSERT_TRUE(same_values(round_trip(group), source_values(linear), linear.weight.cols))
          << "a row is a code; the scale byte is " << byte << (anchored ? ", beside a scale of 1" : "");
    }
  }
  EXPECT_GT(held, 0);
}

TEST_P(Packings, HoldAnyScaleAsAnOddRow) {
  if (packing().name != "gpu_bands_with_odd_rows") GTEST_SKIP() << "another packing comes after it";
  for (uint32_t byte = 0; byte < 256; ++byte) {
    const Linear linear = every_code(store, format(), byte, true);
    ASSERT_TRUE(holds(Group::plain(shape(linear.weight.rows, linear.weight.cols), linear))) << byte;
  }
}

// A huge scale must not push the ordinary rows out of the window.
TEST_P(Packings, MakeNoOtherRowOdd) {
  if (packing().odd_row_offsets == nullptr) GTEST_SKIP() << "it has no odd rows";
  const GroupShape rows = shape(200, 128);
  for (const int64_t odd_row : {0, 77, 99, 199}) {
    const Linear linear = store.seeded(random, Numbers::kExact, format(), rows.rows, rows.k, false);
    set_scale(linear.weight, odd_row, 1, 254);
    std::vector<uint8_t> untiled;
    const GuardedScratch packed(cpu_device(), packing().group_bytes(rows));
    packing().pack(rows, Group::plain(rows, linear).source(untiled), packed.data());
    for (int64_t row = 0; row < rows.rows; ++row) {
      const bool is_odd = packed.data()[cuda::odd::flag_offset(packing().odd_row_offsets(rows), row)] != std::byte{0};
      ASSERT_EQ(is_odd, row / 2 == odd_row / 2) << "row " << row << ", with a huge scale in " << odd_row;
    }
  }
}

// Dead blocks of real weights have such scales.
TEST_P(Packings, FoldAnyTinyScaleInBf16) {
  if (packing().name != "gpu_bands" || GetParam().dtype != DType::kBf16 || format() == Format::kNvfp4)
    GTEST_SKIP() << "it is for MX scales in BF16 bands";
  for (uint32_t byte = 0; byte < 127; ++byte) {
    const Linear linear = every_code(store, format(), byte, true, false);
    ASSERT_TRUE(holds(Group::plain(shape(linear.weight.rows, linear.weight.cols), linear))) << byte;
  }
}

TEST_P(Packings, TakeLittleMoreRoomThanTheCheckpoint) {
  // gpt-oss, Qwen3-30B, and an eighth of DeepSeek-V3.
  for (const auto& [hidden, width, has_bias] : {std::tuple{2880, 2880, true}, {2048, 768, false}, {7168, 256, false}}) {
    // Blackwell's block-scaled MMAs read whole tiles, so their padding does not count.
    const int64_t side = packing().name == "blackwell_tiles" ? 128 : 1;
    const int64_t weights =
        round_up(2 * width, side) * round_up(hidden, side) + round_up(hidden, side) * round_up(width, side);
    const int64_t bias_bytes = has_bias ? 2 * (2 * width + hidden) : 0;  // In BF16.
    const int64_t source_bytes =
        code_bytes(format(), weights) + weights / block_size(format()) * bytes_per_scale(format()) + bias_bytes;
    const int64_t packed_bytes = packing().group_bytes(shape(2 * width, hidden, has_bias, true)) +
                                 packing().group_bytes(shape(hidden, width, has_bias));
    EXPECT_LE(100 * packed_bytes, 102 * source_bytes) << hidden << " x " << width;
  }
}

INSTANTIATE_TEST_SUITE_P(Registry, Packings, testing::ValuesIn(packing_cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
