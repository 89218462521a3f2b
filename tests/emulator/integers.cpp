// Integer arithmetic, logic and moves.
#include <algorithm>

#include "emulator/elementwise.h"

namespace blockscale::emulator {
namespace {

using U = uint64_t;
using S = int64_t;

U permute(U a, U b, U selectors) {
  const U bytes = (a & kAllLanes) | b << 32;
  U result = 0;
  for (int index = 0; index < 4; ++index) {
    const U selector = selectors >> 4 * index;
    const U byte = bytes >> 8 * (selector & 7) & 0xFF;
    result |= ((selector & 8) != 0 ? byte / 128 * 0xFF : byte) << 8 * index;
  }
  return result;
}

U look_up_bits(U a, U b, U c, U table) {
  U result = 0;
  for (int row = 0; row < 8; ++row) {
    if ((table >> row & 1) != 0)
      result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  }
  return result;
}

// Also packs and unpacks.
Action move(const Instruction& instruction) {
  const std::vector<int> to = instruction.operands[0].slots;
  const std::vector<int> from = instruction.operands[1].slots;
  if (to.size() == from.size()) return elementwise(instruction, [](U a, U, U, U) { return a; });
  const Type part{'b', instruction.types[0].bits / static_cast<int>(to.size() * from.size())};
  return [=](Lanes& lanes) {
    return lanes.each([&](int lane) {
      U whole = from.size() == 1 ? lanes[from[0]][lane] : 0;
      for (size_t i = 0; i < from.size(); ++i) whole |= part.extend(lanes[from[i]][lane]) << i * part.bits;
      for (size_t i = 0; i < to.size(); ++i) lanes[to[i]][lane] = whole >> i * part.bits;
    });
  };
}

Action logic(const Instruction& instruction, Type type) {
  const std::string& name = instruction.name();
  const auto with = [&](auto compute) { return elementwise(instruction, compute); };
  if (name == "and") return with([](U a, U b, U, U) { return a & b; });
  if (name == "or") return with([](U a, U b, U, U) { return a | b; });
  if (name == "xor") return with([](U a, U b, U, U) { return a ^ b; });
  if (name == "not") return with([](U a, U, U, U) { return ~a; });
  if (name == "selp") return with([](U a, U b, U c, U) { return c % 2 == 1 ? a : b; });
  if (name == "lop3") return with(look_up_bits);
  if (name == "prmt" && instruction.words.size() == 2) return with([](U a, U b, U c, U) { return permute(a, b, c); });
  if (name == "dp4a" && type.kind == 'u')
    return with([](U a, U b, U sum, U) {
      for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xFF) * (b >> shift & 0xFF);
      return sum;
    });
  if (name == "popc") return with([=](U a, U, U, U) { return std::popcount(type.extend(a)); });
  if (name == "clz") return with([=](U a, U, U, U) { return std::countl_zero(type.extend(a)) - 64 + type.bits; });
  if (name == "brev")
    return with([=](U a, U, U, U) {
      U reversed = 0;
      for (int bit = 0; bit < type.bits; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  if (name == "bfind" && type.kind == 'u')
    return with([=, amount = instruction.has("shiftamt")](U a, U, U, U) {
      const int top = 63 - std::countl_zero(type.extend(a));
      return amount && top >= 0 ? type.bits - 1 - top : top;
    });
  if (name == "shl") return with([](U a, U b, U, U) { return (b & kAllLanes) < 64 ? a << (b & 63) : 0; });
  if (name == "shr")
    return with([=](U a, U b, U, U) {
      const U count = b & kAllLanes;
      if (type.kind == 's') return static_cast<U>(static_cast<S>(type.extend(a)) >> std::min<U>(count, 63));
      return count < 64 ? type.extend(a) >> count : 0;
    });
  if (name == "shf")
    return with([left = instruction.has("l"), wraps = instruction.has("wrap")](U a, U b, U c, U) {
      const U count = wraps ? c & 31 : std::min<U>(c & kAllLanes, 32);
      return ((a & kAllLanes) | b << 32) >> (left ? 32 - count : count);
    });
  if (name == "bfe")
    return with([=](U a, U b, U c, U) {
      return Type{type.kind, static_cast<int>(c & 0xFF)}.extend(type.extend(a) >> (b & 0xFF));
    });
  if (name == "bfi")
    return with([](U a, U b, U c, U d) {
      const U field = Type{'b', static_cast<int>(d & 0xFF)}.mask() << (c & 0xFF);
      return (a << (c & 0xFF) & field) | (b & ~field);
    });
  return {};
}

// `Number` is the 64-bit type of the same sign.
template <class Number>
Action arithmetic(const Instruction& instruction, Type type) {
  const std::string& name = instruction.name();
  const auto with = [&](auto compute) {
    return elementwise(instruction, [=](U a, U b, U c, U) {
      return static_cast<U>(compute(static_cast<Number>(type.extend(a)), static_cast<Number>(type.extend(b)), c));
    });
  };
  using N = Number;
  if (name == "add") return with([](U a, U b, U) { return a + b; });
  if (name == "sub") return with([](U a, U b, U) { return a - b; });
  if (name == "neg") return with([](U a, U, U) { return -a; });
  if (name == "abs") return with([](S a, S, U) { return std::abs(a); });
  if (name == "min") return with([](N a, N b, U) { return std::min(a, b); });
  if (name == "max") return with([](N a, N b, U) { return std::max(a, b); });
  if (name == "div") return with([](N a, N b, U) { return b != 0 ? a / b : ~N{0}; });
  if (name == "rem") return with([](N a, N b, U) { return b != 0 ? a % b : ~N{0}; });
  if (name == "setp")
    return with([orders = accepted_orders(instruction)](N a, N b, U) { return satisfies(orders, a, b); });
  if (name == "mul" || name == "mad") {
    return with([adds = name == "mad", shift = instruction.has("hi") ? type.bits : 0](N a, N b, U c) {
      return static_cast<U>(static_cast<unsigned __int128>(a) * b >> shift) + (adds ? c : 0);
    });
  }
  return {};
}

}  // namespace

Action integer_action(const Instruction& instruction) {
  if (instruction.types.empty() || instruction.has("cc") || instruction.has("sat")) return {};
  const Type type = instruction.types.back();
  if (instruction.name() == "mov") return move(instruction);
  if (instruction.name() == "cvt") {
    return elementwise(instruction, [=, to = instruction.types[0]](U a, U, U, U) { return to.extend(type.extend(a)); });
  }
  if (instruction.name() == "max" && instruction.has("u16x2")) {
    return elementwise(instruction, [](U a, U b, U, U) {
      return std::max(a & 0xFFFF, b & 0xFFFF) | std::max(a & 0xFFFF0000, b & 0xFFFF0000);
    });
  }
  if (Action action = logic(instruction, type)) return action;
  if (type.kind == 'f' || type.kind == 'h') return {};
  return type.kind == 's' ? arithmetic<S>(instruction, type) : arithmetic<U>(instruction, type);
}

}  // namespace blockscale::emulator
