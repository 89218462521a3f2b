// A block-scaled matrix in an arena, contiguous and with linear scales.
#pragma once

#include <cstring>

#include "formats/matrix.h"
#include "formats/scaling.h"
#include "harness/workloads/arena.h"

namespace blockscale {

class ScaledArrays {
 public:
  // An output, for seeded values of variance 1.
  ScaledArrays(Arena& arena, Format format, int64_t rows, int64_t cols, bool columnwise = false)
      : ScaledArrays(arena, {.format = format, .rows = rows, .cols = cols, .columnwise = columnwise},
                     nvfp4_global_scale(kSeededAmax, usual_recipe(format))) {}

  // An input, whose lines are the source's rows. Only FP8 with tiled scales can be column-wise here.
  ScaledArrays(Arena& arena, const ScaledMatrix& source, ScaleLayout layout = ScaleLayout::kLinear,
               bool columnwise = false)
      : ScaledArrays(arena,
                     {.format = source.format,
                      .rows = columnwise ? source.cols : source.rows,
                      .cols = columnwise ? source.rows : source.cols,
                      .scale_layout = layout,
                      .columnwise = columnwise},
                     source.global_scale.value) {
    auto* const codes = reinterpret_cast<uint8_t*>(arena.initial(codes_));
    std::memcpy(codes, source.codes, source.rows * source.codes_stride_bytes);
    for (int64_t at = 0; columnwise && at < source.rows * source.cols; ++at)
      codes[at] = *source.codes_at(at % source.rows, at / source.rows);
    auto* const scales = reinterpret_cast<uint8_t*>(arena.initial(scales_));
    const int64_t blocks = source.blocks();
    for (int64_t row = 0; row < source.rows; ++row) {
      for (int64_t block = 0; block < blocks; ++block)
        scales[scale_offset(layout, blocks, row, block, blocks)] = source.scale(row, block);
    }
  }

  OutputMatrix output(int64_t copy) const {
    return view<OutputMatrix>(arena_->at<uint8_t>(codes_, copy), arena_->at<uint8_t>(scales_, copy),
                              global_scale(copy));
  }
  InputMatrix input(int64_t copy) const {
    return view<InputMatrix>(arena_->at<const uint8_t>(codes_, copy), arena_->at<const uint8_t>(scales_, copy),
                             global_scale(copy));
  }
  InputMatrix result() const {
    return view<InputMatrix>(arena_->result<uint8_t>(codes_), arena_->result<uint8_t>(scales_),
                             has_global_scale(shape_.format) ? arena_->result<float>(global_scale_) : nullptr);
  }
  float* global_scale(int64_t copy) const {
    return has_global_scale(shape_.format) ? arena_->at<float>(global_scale_, copy) : nullptr;
  }

 private:
  static constexpr float kSeededAmax = 6;

  ScaledArrays(Arena& arena, const InputMatrix& shape, float global_scale)
      : arena_(&arena),
        shape_(shape),
        codes_(arena.add(shape.rows * code_bytes(shape.format, shape.cols))),
        scales_(arena.add(scale_bytes(shape.scale_layout, shape.lines(), shape.blocks()))),
        global_scale_(arena.add(&global_scale, sizeof global_scale)) {}

  template <class Matrix, class Byte, class Address>
  Matrix view(Byte* codes, Byte* scales, Address global) const {
    return {.format = shape_.format,
            .rows = shape_.rows,
            .cols = shape_.cols,
            .codes = codes,
            .codes_stride_bytes = code_bytes(shape_.format, shape_.cols),
            .scales = scales,
            .scales_stride_bytes = shape_.columnwise ? shape_.cols : shape_.blocks(),
            .scale_layout = shape_.scale_layout,
            .global_scale = {global},
            .columnwise = shape_.columnwise};
  }

  const Arena* arena_;
  InputMatrix shape_;
  Arena::Array codes_;
  Arena::Array scales_;
  Arena::Array global_scale_;
};

}  // namespace blockscale
