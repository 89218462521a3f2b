// sm_120's block-scaled mma.sync, from the PTX manual.
#pragma once

#include "models/numbers.h"

namespace blockscale::models {

struct WarpMma {
  int k;  // 64 for packed FP4, else 32.
  Code scale;
  int blocks;  // Along k.
};

struct WarpOperand {
  Code code;
  int scale_byte;
  int scale_thread;
};

// read(index, lane) is a lane's register of the operand, and read(-1, lane) its word of scales.
template <class Read>
BLOCKSCALE_MODEL Line warp_line(const WarpMma& mma, const WarpOperand& operand, int quad, int first_register,
                                int register_step, int scale_lane, Read read) {
  const int register_elements = mma.k / 8;
  const int shift = operand.code == Code::kE2m1 && mma.k == 32 ? 2 : 0;
  const uint32_t scales = read(-1, scale_lane);
  Line line{};
  for (int part = 0; part < 8; ++part) {
    const uint32_t word = read(first_register + part / 4 * register_step, 4 * quad + part % 4);
    const double scale = value_of(mma.scale, scales >> 8 * (operand.scale_byte + part * mma.blocks / 8));
    for (int i = 0; i < register_elements; ++i) {
      line[part * register_elements + i] = scale * value_of(operand.code, word >> (i * 32 / register_elements + shift));
    }
  }
  return line;
}

template <class Read>
BLOCKSCALE_MODEL Line warp_row(const WarpMma& mma, const WarpOperand& a, int row, Read read) {
  return warp_line(mma, a, row % 8, row / 8, 2, row % 8 * 4 + 2 * a.scale_thread + row / 8, read);
}

template <class Read>
BLOCKSCALE_MODEL Line warp_column(const WarpMma& mma, const WarpOperand& b, int col, Read read) {
  return warp_line(mma, b, col, 0, 1, 4 * col + b.scale_thread, read);
}

constexpr Place result_place(int lane, int index) { return {lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2}; }

// Where ldmatrix.b8x16.b4x16_p64 takes a lane's four codes from, within the row that it reads.
constexpr int spread_source_byte(int lane) { return lane % 4 * 2; }

// Where ldmatrix.m16n16.trans.b8 takes a byte of a lane's register from: the lane that names its row, and its column.
constexpr Place transposed_source(int lane, int index, int byte) {
  return {index / 2 * 16 + lane % 4 * 4 + byte, lane / 4 + index % 2 * 8};
}

constexpr uint32_t spread_codes(uint32_t codes) {
  return (codes & 0xF) | (codes & 0xF0) << 4 | (codes & 0xF00) << 8 | (codes & 0xF000) << 12;
}

}  // namespace blockscale::models
