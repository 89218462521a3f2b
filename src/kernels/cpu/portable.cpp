// GEMM and the MoE layer for any CPU: the compiler's own vectors of four.
#define BLOCKSCALE_CPU_TARGET
#include "kernels/cpu/driver.h"
#include "kernels/cpu/slab_product.h"

namespace blockscale::cpu {
namespace {

constexpr auto kE4m3Values = decode_table<256>(e4m3());
constexpr auto kE5m2Values = decode_table<256>(e5m2());

struct Portable {
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = uint32_t;
  static constexpr Tile kStreamTile{.vectors = 2, .rows = 1};
  static constexpr int kFp4StreamPasses = 1;
  static constexpr Tile kCachedTile{.vectors = 4, .rows = 2};

  static Floats broadcast(float value) { return Floats{value, value, value, value}; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
  static Words widen_bytes(const uint8_t* bytes) { return Words{bytes[0], bytes[1], bytes[2], bytes[3]}; }
  // Read as normal numbers, the two subnormal codes give 0.5 and 0.75. 2x - 1 mends them, and is no less than x
  // elsewhere.
  static Floats decode_e2m1(Words codes) {
    const auto normal = reinterpret_cast<Floats>(((codes & 7) << 22) + float_bits(0.5F));
    const Floats subnormal = normal + normal - 1;
    const Floats magnitude = subnormal < normal ? subnormal : normal;
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(magnitude) | (codes & 8) << 28);
  }
  static Floats decode_e4m3(const uint8_t* codes) { return look_up(kE4m3Values.data(), codes); }
  static Floats decode_e5m2(const uint8_t* codes) { return look_up(kE5m2Values.data(), codes); }

 private:
  static Floats look_up(const float* table, const uint8_t* codes) {
    return Floats{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
  }
};

constexpr CoreRates kRates{.decode = 4e3, .multiply = 15e3};

}  // namespace

std::span<const Kernel> portable_kernels() {
  static constexpr std::array kKernels{describe<multiply_slab<Portable>, kRates>("cpu_portable", {})};
  return kKernels;
}

}  // namespace blockscale::cpu
