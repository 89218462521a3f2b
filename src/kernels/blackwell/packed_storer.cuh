// The epilogue of a product with packed weights, for one warp and one task.
#pragma once

#include "kernels/blackwell/packed_tasks.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/moe/store_fragments.cuh"

namespace blockscale::blackwell {

// It reads what it needs from global memory when it is made, which can be before the sums are ready.
template <class Pair>
class PackedStorer {
  static constexpr int kRoomLines = 32;
  static constexpr int kHiddenBytes = kTaskRows;  // Two rows of gate/up make a slot's value of two bytes.

 public:
  static constexpr int kRoomBytes = Pair::kScaled ? kRoomLines * kHiddenBytes : 0;
  static constexpr bool kTakesRows = false;

  // `row` is the first of the warp's, within the task.
  __device__ PackedStorer(const PackedParams& params, const PackedTask& task, int row)
      : params_(params),
        task_(task),
        row_(task.row + row + lane() / 4 * 4),
        terms_(cuda::FragmentTerms::load(params.product, task.weights(params), min(row_, params.product.rows - 1))) {
    if constexpr (kHasGlobalScale) {
      for (float& multiplier : terms_.multipliers) multiplier *= params.static_scales.input;
    }
  }

  // Each lane gets the global scale of one of the 32 lines from there on.
  __device__ float scales_from(int line) const {
    return has_row_scales() ? params_.row_scales[task_.input_row(params_, line + lane())] : 1;
  }

  // The whole warpgroup calls it. `scales` has scales_from() for each 32 of the lines.
  template <int kCount>
  __device__ __forceinline__ void store(int line, Accumulators<kCount>& acc, const float* scales, Room room) const {
    if (has_row_scales()) {
#pragma unroll
      for (int index = 0; index < kCount / 4; ++index) {
        const int j = index / 2;
        const float scale = __shfl_sync(~0U, scales[j / 4], j % 4 * 8 + own_slot() + index % 2);
#pragma unroll
        for (int part = 0; part < 4; ++part) acc[part / 2][j][part % 2 * 2 + index % 2] *= scale;
      }
    }
    if constexpr (Pair::kScaled) {
      if (params_.product.epilogue.kind == cuda::OutputKind::kBlockCodes) return store_codes<kCount>(line, acc, room);
    }
    if (params_.sums.parts > 1) return store_part<kCount>(line, acc);
    // One kernel serves both 16-bit types, so the epilogue reads the type at run time.
    cuda::store_fragment_tile<kCount, DType{}>(
        params_.product, {task_.weights(params_), row_, task_.first_slot + line, task_.lines - line},
        [&] { return terms_; }, [&](int pair, int j, int i) { return acc[pair][j][i]; });
  }

 private:
  static constexpr bool kHasGlobalScale = Pair::kScaled && Pair::kA == Format::kNvfp4;
  static constexpr int kRun = 16;

  __device__ static int own_slot() { return lane() % 4 * 2; }
  __device__ bool has_row_scales() const { return kHasGlobalScale && params_.row_scales != nullptr; }

  template <int kCount>
  __device__ __forceinline__ void store_part(int line, const Accumulators<kCount>& acc) const {
    const cuda::PartialSums& sums = params_.sums;
    const float scale = kHasGlobalScale ? params_.static_scales.input : 1;
    float4* const to = sums.at(task_.part, task_.first_slot + line + own_slot(), row_ / 4);
#pragma unroll
    for (int index = 0; index < kCount / 4; ++index) {
      const int j = index / 2;
      const int i = index % 2;
      if (row_ >= params_.product.rows || line + 8 * j + i + own_slot() >= task_.lines) break;
      to[(8 * j + i) * sums.quads] = {acc[0][j][i] * scale, acc[0][j][2 + i] * scale, acc[1][j][i] * scale,
                                      acc[1][j][2 + i] * scale};
    }
  }

  // A thread has two hidden values of eight slots, and a block lies in eight threads or more. So the values pass
  // through shared memory, and each thread then quantizes a run of one slot as quantize_rows.cu would.
  template <int kCount>
  __device__ __forceinline__ void store_codes(int line, const Accumulators<kCount>& acc, Room room) const {
    if (task_.row >= params_.product.rows) return;
    const cuda::Epilogue& epilogue = params_.product.epilogue;
#pragma unroll
    for (int first = 0; first < kCount; first += kRoomLines) {
      if (line + first >= task_.lines) break;
      uint32_t pairs[kRoomLines / 4];
#pragma unroll
      for (int index = 0; index < kRoomLines / 4; ++index) {
        float values[4];
        terms_.apply([&](int pair, int j, int i) { return acc[pair][j][i]; }, first / 8 + index / 2, index % 2, values);
        pairs[index] =
            cuda::round_pair<DType{}>(epilogue, cuda::apply_sigmoid_gate(epilogue.activation, values[0], values[1]),
                                      cuda::apply_sigmoid_gate(epilogue.activation, values[2], values[3]));
      }
      room.meet();  // The lines before these have been read.
#pragma unroll
      for (int index = 0; index < kRoomLines / 4; ++index) {
        const uint32_t place = swizzled<kHiddenBytes>(own_slot() + index % 2, row_ % kTaskRows);
        store_shared(room.address + place + index / 2 * 8 * kHiddenBytes, pairs[index]);
      }
      room.meet();
      quantize_run(line + first, room);
    }
  }

  __device__ __forceinline__ void quantize_run(int first_line, Room room) const {
    constexpr Format kFormat = Pair::kB;
    constexpr int kRuns = kHiddenBytes / 2 / kRun;
    const cuda::GemmParams& product = params_.product;
    const auto line = static_cast<int>(threadIdx.x % 128 / kRuns);
    const auto run = static_cast<int>(threadIdx.x % kRuns);
    const int col = task_.row / 2 + run * kRun;
    std::array<uint32_t, kRun / 2> words;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_shared<4>(&words[4 * half], room.address + swizzled<kHiddenBytes>(line, 2 * run * kRun + 16 * half));
    if (2 * col >= product.rows) words = {};
    const auto halves = std::bit_cast<std::array<uint16_t, kRun>>(words);
    const auto values = product.epilogue.linear.dtype == DType::kBf16 ? cuda::widen_run<DType::kBf16>(halves)
                                                                      : cuda::widen_run<DType::kF16>(halves);
    const BlockScale scale =
        block_scale(kFormat, usual_recipe(kFormat), cuda::block_amax<kFormat>(values), params_.static_scales.hidden);
    if (first_line + line >= task_.lines) return;
    const int slot = task_.first_slot + first_line + line;
    const auto put = [&](int at, const std::array<uint8_t, code_bytes(kFormat, kRun)>& codes, uint32_t scale_byte) {
      std::byte* const to = product.output + slot * product.output_stride_bytes + code_bytes(kFormat, at);
      cuda::store_run<true>(reinterpret_cast<uint8_t*>(to), codes);
      if (at % block_size(kFormat) != 0) return;
      params_.output_blocks[cuda::InputScales::block_offset(slot, at, params_.output_count, block_size(kFormat))] =
          scale_byte;
    };
    put(col, cuda::encode_run<kFormat>(values, scale), scale.byte);
    // The next product reads whole chunks, and a task makes half of one.
    if (task_.row + kTaskRows >= product.rows && col % kScaledK < kScaledK / 2) put(col + kScaledK / 2, {}, 0);
  }

  const PackedParams& params_;
  const PackedTask& task_;
  int row_;  // This thread's four rows start here.
  cuda::FragmentTerms terms_;
};

}  // namespace blockscale::blackwell
