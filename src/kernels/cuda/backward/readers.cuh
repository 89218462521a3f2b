// Packed weights as 16-bit values, two rows by 16 k at a time.
//
// A reader is made from a group. `load` only starts reading, so that `decode` can come after other work. The weights
// are what `decode` gives times `multiplier()`. A row past the matrix gives finite values.
#pragma once

#include "kernels/cuda/backward/band_scaling.cuh"
#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/weights/odd_rows.h"
#include "kernels/cuda/weights/rounded_layout.h"

namespace blockscale::cuda {

using RowPair = uint32_t[2][8];

template <class T>
__device__ __forceinline__ T read_global(const std::byte* from) {
  return __ldg(reinterpret_cast<const T*>(from));
}

// The four words of one step of a pair of rows in bands, in each plane.
template <Format kFormat>
struct StepWords {
  uint32_t words[bands::planes(kFormat)][4];

  __device__ void load(const std::byte* band, int row, int step) {
#pragma unroll
    for (int plane = 0; plane < bands::planes(kFormat); ++plane) {
#pragma unroll
      for (int t = 0; t < 4; ++t)
        words[plane][t] = read_global<uint32_t>(band + bands::step_word_offset(kFormat, row + plane, step, t));
    }
  }

  template <DType kType>
  __device__ void decode(uint32_t factors, RowPair& rows) const {
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const auto elements = bands::spread_step<kFormat, kType>(words[0][t], words[bands::planes(kFormat) - 1][t]);
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i % 2][i / 2 * 4 + t] = multiply_pair<kType>(elements[i], factors, i % 2);
    }
  }
};

constexpr const std::byte* band_of(const GroupShape& shape, Format format, const std::byte* group, int row) {
  return group + bands::bands_offset(format, shape.rows, shape.has_bias) +
         row / bands::kBandRows * bands::band_bytes(format, shape.k);
}

template <Format kFormat, DType kType>
class BandReader {
 public:
  static TermOffsets term_offsets(const GroupShape& shape) { return bands::term_offsets(shape); }

  __device__ BandReader(const GroupShape& shape, const std::byte* group)
      : shape_(shape), group_(group), scaling_(reinterpret_cast<const bands::Header*>(group)->multipliers) {}

  __device__ float multiplier() const { return scaling_.value(); }

  // These two are for OddRowReader. What `decode` gives, times the unit, is elements times scales.
  static constexpr OddRowOffsets offsets(const GroupShape& shape) { return bands::odd_row_offsets(shape); }
  __device__ float unit() const {
    const int exponent = reinterpret_cast<const bands::Header*>(group_)->exponents[0];
    return has_global_scale(kFormat) ? power_of_two(exponent) : multiplier();
  }

  __device__ void load(int row, int step) {
    using namespace bands;
    const std::byte* const band = band_of(shape_, kFormat, group_, row);
    block_ = step % kChunkSteps * 16 / block_size(kFormat);
    codes_.load(band, row, step);
    scales_ = read_global<uint32_t>(band + step / kChunkSteps * chunk_bytes(kFormat) +
                                    scales_offset(kFormat, row % kBandRows / 2) + block_ / 2 * 4);
  }

  __device__ void decode(RowPair& rows) const {
    codes_.template decode<kType>(scaling_.factors(scales_, block_ % 2), rows);
  }

 private:
  const GroupShape& shape_;
  const std::byte* group_;
  bands::SharedMultiplier<kFormat, kType> scaling_;
  StepWords<kFormat> codes_{};
  uint32_t scales_ = 0;
  int block_ = 0;
};

// Float scales vary along the sum, so these weights are rounded to 16 bits.
template <DType kType>
class FloatScaleReader {
 public:
  static TermOffsets term_offsets(const GroupShape& shape) { return bands::term_offsets(shape); }

  __device__ FloatScaleReader(const GroupShape& shape, const std::byte* group) : shape_(shape), group_(group) {}

  __device__ static float multiplier() { return 1; }

  __device__ void load(int row, int step) {
    using namespace bands;
    const std::byte* const band = band_of(shape_, Format::kFp8, group_, row);
    codes_.load(band, row, step);
    of_rows_ = read_global<float2>(group_ + row_scales_offset(shape_.rows, shape_.has_bias) + row * sizeof(float));
    of_tile_ = read_global<float2>(band + step / kChunkSteps * chunk_bytes(Format::kFp8) +
                                   tile_scales_offset(row % kBandRows / 2, step % kChunkSteps / 2));
  }

  __device__ void decode(RowPair& rows) const {
    codes_.template decode<kType>(bands::fp8_gain(kType), rows);
#pragma unroll
    for (int index = 0; index < 16; ++index) {
      const float scale = index < 8 ? of_rows_.x * of_tile_.x : of_rows_.y * of_tile_.y;
      const float2 elements = unpack_pair<kType>(rows[index / 8][index % 8]);
      rows[index / 8][index % 8] = pack_pair<kType>(elements.x * scale, elements.y * scale);
    }
  }

 private:
  const GroupShape& shape_;
  const std::byte* group_;
  StepWords<Format::kFp8> codes_{};
  float2 of_rows_{};
  float2 of_tile_{};
};

// The checkpoint's own codes and scale of a row's 16 k.
template <Format kFormat>
struct PlainStep {
  static constexpr int kBytes = code_bytes(kFormat, 16);
  std::array<uint8_t, kBytes> codes;
  uint32_t scale;

  template <DType kType>
  __device__ void decode(uint32_t (&row)[8]) const {
    const float factor = decode_scale(scale, kFormat);
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int at = index * kBytes / 8;
      const float2 elements = decode_pair<kFormat>(is_fp4(kFormat) ? codes[at] : codes[at] | codes[at | 1] << 8);
      row[index] = pack_pair<kType>(elements.x * factor, elements.y * factor);
    }
  }
};

// For the twin of a layout with odd rows. No one power of two suits all of them, so it gives elements times scales.
template <class Folded, Format kFormat, DType kType>
class OddRowReader {
 public:
  static TermOffsets term_offsets(const GroupShape& shape) {
    return {Folded::offsets(shape).biases, Folded::offsets(shape).trailer};
  }

  __device__ OddRowReader(const GroupShape& shape, const std::byte* group)
      : folded_(shape, group), shape_(shape), group_(reinterpret_cast<const uint8_t*>(group)) {}

  __device__ float multiplier() const {
    const auto* const scales = reinterpret_cast<const double*>(group_ + Folded::offsets(shape_).trailer);
    return fmaxf(static_cast<float>(scales[0]), static_cast<float>(scales[1]));
  }

  __device__ void load(int row, int step) {
    const OddRowOffsets offsets = Folded::offsets(shape_);
    is_odd_ = group_[odd::flag_offset(offsets, row)] != 0;
    if (!is_odd_) return folded_.load(row, step);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const odd::Row place(shape_, offsets, row + i);
      steps_[i] = {load_run<PlainStep<kFormat>::kBytes>(group_ + place.codes(16 * step)),
                   group_[place.scale(16 * step)]};
    }
  }

  __device__ void decode(RowPair& rows) const {
    if (is_odd_) {
#pragma unroll
      for (int i = 0; i < 2; ++i) steps_[i].template decode<kType>(rows[i]);
      return;
    }
    folded_.decode(rows);
    const float unit = folded_.unit();
#pragma unroll
    for (int index = 0; index < 16; ++index) {
      const float2 elements = unpack_pair<kType>(rows[index / 8][index % 8]);
      rows[index / 8][index % 8] = pack_pair<kType>(elements.x * unit, elements.y * unit);
    }
  }

 private:
  Folded folded_;
  const GroupShape& shape_;
  const uint8_t* group_;
  PlainStep<kFormat> steps_[2]{};
  bool is_odd_ = false;
};

// The gradient passes straight through the rounding, so these are the checkpoint's own weights.
template <DType kType>
class RoundedReader {
 public:
  static TermOffsets term_offsets(const GroupShape& shape) { return bands::term_offsets(shape); }

  __device__ RoundedReader(const GroupShape& shape, const std::byte* group) : shape_(shape), group_(group) {}

  __device__ float multiplier() const {
    const auto* const scales = reinterpret_cast<const double*>(group_ + sizeof(bands::Header));
    return fmaxf(static_cast<float>(scales[0]), static_cast<float>(scales[1]));
  }

  __device__ void load(int row, int step) {
    using namespace rounded;
    const std::byte* const chunk = group_ + first_band_offset(shape_.rows, shape_.has_bias) +
                                   row / kBandRows * band_bytes(Format::kNvfp4, shape_.k) +
                                   step / kChunkSteps * kChunkBytes;
    words_ = read_global<uint4>(chunk + word_offset(row % kBandRows, 0, step % kChunkSteps));
    levels_ = read_global<uint16_t>(chunk + scale_offset(row % kBandRows, step % kChunkSteps));
    largest_ = read_global<float2>(group_ + largest_scales_offset(shape_.rows, shape_.has_bias) + row * sizeof(float));
  }

  __device__ void decode(RowPair& rows) const {
    const uint32_t words[4]{words_.x, words_.y, words_.z, words_.w};
#pragma unroll
    for (int index = 0; index < 16; ++index) {
      const int row = index / 8;
      // A row past the matrix has no largest scale.
      const float largest = fmaxf(row == 0 ? largest_.x : largest_.y, 0x1p-9F);
      const float scale = rounded::scale_at(static_cast<int>(levels_ >> 8 * row & 0xFF), largest);
      const auto weight = [&](int value) {
        return blockscale::decode(rounded::code_in(words[index % 8 / 4 * 2 + row], value), e2m1()) * scale;
      };
      rows[row][index % 8] = pack_pair<kType>(weight(index % 4 * 2), weight(index % 4 * 2 + 1));
    }
  }

 private:
  const GroupShape& shape_;
  const std::byte* group_;
  uint4 words_{};
  uint32_t levels_ = 0;
  float2 largest_{};
};

// For a layout that holds the checkpoint's own codes and scales. `Places` says where.
template <class Places, Format kFormat, DType kType>
class CodeReader {
 public:
  static TermOffsets term_offsets(const GroupShape& /*shape*/) { return Places::kTerms; }

  __device__ CodeReader(const GroupShape& shape, const std::byte* group)
      : places_{{kFormat, shape.rows, shape.k, shape.has_bias}}, group_(reinterpret_cast<const uint8_t*>(group)) {}

  __device__ float multiplier() const {
    constexpr int64_t kOffset = Places::kTerms.global_scales;
    const auto* const scales = reinterpret_cast<const double*>(group_ + kOffset);
    return fmaxf(static_cast<float>(scales[0]), static_cast<float>(scales[1]));
  }

  __device__ void load(int row, int step) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = min(row + i, static_cast<int>(places_.rows) - 1);
      steps_[i] = {load_run<PlainStep<kFormat>::kBytes>(group_ + places_.codes(own, step)),
                   group_[places_.scale(own, step * 16 / block_size(kFormat))]};
    }
  }

  __device__ void decode(RowPair& rows) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) steps_[i].template decode<kType>(rows[i]);
  }

 private:
  Places places_;
  const uint8_t* group_;
  PlainStep<kFormat> steps_[2]{};
};

}  // namespace blockscale::cuda
