// Instructions that several lanes, warps or blocks execute together.
#include <algorithm>

#include "emulator/machine.h"

namespace blockscale::emulator {
namespace {

// Once all the members are here, gives each the result of compute(lane, a copy of the source's lanes).
template <class Compute>
Action across_lanes(const Instruction& instruction, Compute compute) {
  return [=, to = instruction.slot(0), from = instruction.slot(1),
          members = instruction.operands.back().slot()](Lanes& lanes) {
    if (!lanes.converged(lanes[members][lanes.first()])) return false;
    const std::array<uint64_t, 32> source = lanes[from];
    return lanes.each([&](int lane) { lanes[to][lane] = compute(lanes, lane, source); });
  };
}

Action shuffle(const Instruction& instruction) {
  const std::string mode = instruction.words[2];
  const int lane_slot = instruction.slot(2);
  const int bounds_slot = instruction.slot(3);
  const std::vector<int> results = instruction.operands[0].slots;
  return across_lanes(instruction, [=, kind = mode[0]](Lanes& lanes, int lane, const auto& source) {
    const auto b = static_cast<int>(lanes[lane_slot][lane] & 31);
    const auto segment = static_cast<int>(lanes[bounds_slot][lane] >> 8 & 31);
    const int bound = (lane & segment) | (static_cast<int>(lanes[bounds_slot][lane] & 31) & ~segment);
    const int other = kind == 'u'   ? lane - b
                      : kind == 'd' ? lane + b
                      : kind == 'b' ? lane ^ b
                                    : (lane & segment) | (b & ~segment);
    const bool valid = kind == 'u' ? other >= bound : other <= bound;
    if (results.size() == 2) lanes[results[1]][lane] = valid ? 1 : 0;
    if (valid && (lanes.mask >> other & 1) == 0) throw Fault("the lane that is read does not take part");
    return source[valid ? other : lane];
  });
}

Action vote(const Instruction& instruction) {
  return across_lanes(instruction, [mode = instruction.words[2], negated = instruction.operands[1].negated](
                                       Lanes& lanes, int, const auto& source) {
    uint32_t ballot = 0;
    lanes.each([&](int other) { ballot |= ((source[other] % 2 == 1) != negated ? 1U : 0U) << other; });
    return mode == "ballot" ? ballot : static_cast<uint32_t>(mode == "all" ? ballot == lanes.mask : ballot != 0);
  });
}

Action match(const Instruction& instruction) {
  return across_lanes(instruction, [type = instruction.types[0]](Lanes& lanes, int lane, const auto& source) {
    uint32_t same = 0;
    lanes.each([&](int other) { same |= (type.extend(source[other] ^ source[lane]) == 0 ? 1U : 0U) << other; });
    return same;
  });
}

Action reduce(const Instruction& instruction) {
  const int members = instruction.slot(2);
  return across_lanes(instruction, [=, mode = instruction.words[2], type = instruction.types[0]](Lanes& lanes, int lane,
                                                                                                 const auto& source) {
    auto result = static_cast<int64_t>(type.extend(source[lane]));
    lanes.each([&](int other) {
      if (other == lane || (lanes[members][lane] >> other & 1) == 0) return;
      const auto value = static_cast<int64_t>(type.extend(source[other]));
      result = mode == "add"   ? result + value
               : mode == "or"  ? result | value
               : mode == "max" ? std::max(result, value)
                               : std::min(result, value);
    });
    return result;
  });
}

Action block_barrier(const Instruction& instruction) {
  if (instruction.has("red")) return {};
  return [operands = instruction.operands, waits = instruction.has("sync")](Lanes& lanes) {
    Block& block = *lanes.warp.block;
    const auto operand = [&](size_t index) {
      return static_cast<uint32_t>(lanes[operands[index].slot()][lanes.first()]);
    };
    Barrier& barrier = block.barriers.at(operand(0));
    uint64_t& awaited = lanes.group.awaited_generation;
    if (awaited == 0) {
      if (!lanes.converged()) return false;
      awaited = barrier.generation + 1;
      barrier.arrive(std::popcount(lanes.mask), operands.size() > 1 ? operand(1) : block.live_threads);
      lanes.yields = waits && barrier.generation < awaited;
    }
    if (waits && barrier.generation < awaited) return false;
    awaited = 0;
    return true;
  };
}

Action cluster_barrier(const Instruction& instruction) {
  return [arrives = instruction.has("arrive")](Lanes& lanes) {
    Cluster& cluster = *lanes.warp.block->cluster;
    if (!lanes.converged()) return false;
    if (!arrives) return cluster.barrier.generation >= lanes.warp.cluster_generation;
    lanes.warp.cluster_generation = cluster.barrier.generation + 1;
    cluster.barrier.arrive(1, cluster.blocks.size() * lanes.warp.block->warps.size());
    return true;
  };
}

}  // namespace

Action collective_action(const Instruction& instruction) {
  const std::string& name = instruction.name();
  if (name == "fence" || name == "membar" || name == "griddepcontrol" || name == "setmaxnreg" || name == "nanosleep") {
    return [](Lanes&) { return true; };
  }
  if (name == "trap") return [](Lanes&) -> bool { throw Fault("the kernel trapped"); };
  if (name == "shfl") return shuffle(instruction);
  if (name == "vote") return vote(instruction);
  if (name == "match" && instruction.has("any")) return match(instruction);
  if (name == "redux") return reduce(instruction);
  if (name == "elect") {
    return [elected = instruction.operands[0].slots[1]](Lanes& lanes) {
      return lanes.converged() && lanes.each([&](int lane) { lanes[elected][lane] = lane == lanes.first() ? 1 : 0; });
    };
  }
  if (name == "bar" && instruction.has("warp")) {
    return [members = instruction.slot(0)](Lanes& lanes) { return lanes.converged(lanes[members][lanes.first()]); };
  }
  if (name == "barrier" && instruction.has("cluster")) return cluster_barrier(instruction);
  if (name == "bar" || name == "barrier") return block_barrier(instruction);
  return {};
}

}  // namespace blockscale::emulator
