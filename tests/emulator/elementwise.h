#pragma once

#include "emulator/machine.h"

namespace blockscale::emulator {

// destination = compute(a, b, c, d) in each lane. Sources that the instruction lacks repeat its first.
template <class Compute>
Action elementwise(const Instruction& instruction, Compute compute) {
  std::array<int, 5> slots{};
  for (size_t index = 0; index < slots.size(); ++index) {
    slots[index] = instruction.slot(index < instruction.operands.size() ? index : 1);
  }
  return [=](Lanes& lanes) {
    const auto* all = lanes.warp.slots.data();
    auto& result = lanes[slots[0]];
    return lanes.each([&](int lane) {
      result[lane] = compute(all[slots[1]][lane], all[slots[2]][lane], all[slots[3]][lane], all[slots[4]][lane]);
    });
  };
}

// Which of less, equal, greater and unordered satisfy a setp, as bits 0 to 3.
inline unsigned accepted_orders(const Instruction& instruction) {
  static const std::map<std::string, unsigned> kOrders{
      {"lt", 1},   {"eq", 2},   {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6}, {"num", 7}, {"nan", 8}, {"ltu", 9},
      {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}, {"lo", 1}, {"ls", 3},  {"hi", 4},  {"hs", 6}};
  if (instruction.operands.size() != 3) throw Fault("there is no model of: " + instruction.text);
  return kOrders.at(instruction.words[1]);
}

template <class T>
uint64_t satisfies(unsigned orders, T a, T b) {
  return orders >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
}

}  // namespace blockscale::emulator
