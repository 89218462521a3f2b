// Block-scaled mma.sync and tcgen05, on tests/models.
#include <algorithm>
#include <cstring>

#include "emulator/counting_barrier.h"
#include "models/tensor_memory.h"
#include "models/warp_mma.h"

namespace blockscale::emulator {
namespace {

using namespace models;

constexpr uint32_t kPoison = 0xFFFFFFFF;

Code code_named(const std::string& word) {
  static const std::map<std::string, Code> kCodes{{"e2m1", Code::kE2m1},
                                                  {"e4m3", Code::kE4m3},
                                                  {"e5m2", Code::kE5m2},
                                                  {"ue4m3", Code::kUe4m3},
                                                  {"ue8m0", Code::kUe8m0}};
  return kCodes.at(word);
}

Action scaled_warp_mma(const Instruction& instruction) {
  const auto from_end = [&](size_t count) { return code_named(instruction.words[instruction.words.size() - count]); };
  const int blocks = instruction.has("scale_vec::4X") ? 4 : instruction.has("scale_vec::2X") ? 2 : 1;
  const WarpMma mma{instruction.has("m16n8k64") ? 64 : 32, from_end(1), blocks};
  return [mma, codes = std::array{from_end(4), from_end(3)}, operands = instruction.operands](Lanes& lanes) {
    if (lanes.mask != kAllLanes) return false;
    std::array<Line, 24> lines{};  // A's, then B's.
    for (const size_t side : {0, 1}) {
      const std::vector<int>& choice = operands[5 + 2 * side].slots;
      const WarpOperand operand{codes[side], static_cast<uint16_t>(lanes[choice[0]][0]),
                                static_cast<uint16_t>(lanes[choice[1]][0])};
      if (operand.scale_byte % mma.blocks != 0 || operand.scale_byte > 3 || operand.scale_thread > (side == 0 ? 1 : 3))
        throw Fault("there is no such choice of scales");
      const auto read = [&](int index, int lane) {
        return static_cast<uint32_t>(
            lanes[index < 0 ? operands[4 + 2 * side].slot() : operands[1 + side].slots[index]][lane]);
      };
      for (int i = 0; i < (side == 0 ? 16 : 8); ++i)
        lines[16 * side + i] = side == 0 ? warp_row(mma, operand, i, read) : warp_column(mma, operand, i, read);
    }
    for (int index = 0; index < 4; ++index) {
      lanes.each([&](int lane) {
        const Place place = result_place(lane, index);
        const auto sum = std::bit_cast<float>(static_cast<uint32_t>(lanes[operands[3].slots[index]][lane]));
        lanes[operands[0].slots[index]][lane] =
            std::bit_cast<uint32_t>(add_product(sum, lines[place.row], lines[16 + place.col]));
      });
    }
    return true;
  };
}

// The rows that ldmatrix's lanes name, eight for each register of its result.
std::array<const std::byte*, 32> matrix_rows(Lanes& lanes, const Operand& place, int64_t registers) {
  std::array<const std::byte*, 32> rows{};
  for (int row = 0; row < 8 * registers; ++row)
    rows[row] = lanes.locate(Space::kShared, lanes.address(place, row), 16, 16);
  return rows;
}

Action load_spread_matrices(const Instruction& instruction) {
  return [slots = instruction.operands[0].slots, place = instruction.operands[1]](Lanes& lanes) {
    if (lanes.mask != kAllLanes) return false;
    const auto rows = matrix_rows(lanes, place, std::ssize(slots));
    return lanes.each([&](int lane) {
      for (size_t matrix = 0; matrix < slots.size(); ++matrix) {
        uint16_t codes = 0;
        std::memcpy(&codes, rows[8 * matrix + lane / 4] + spread_source_byte(lane), sizeof(codes));
        lanes[slots[matrix]][lane] = spread_codes(codes);
      }
    });
  };
}

Action load_transposed_bytes(const Instruction& instruction) {
  return [slots = instruction.operands[0].slots, place = instruction.operands[1]](Lanes& lanes) {
    if (lanes.mask != kAllLanes) return false;
    const auto rows = matrix_rows(lanes, place, std::ssize(slots));
    return lanes.each([&](int lane) {
      for (int index = 0; index < std::ssize(slots); ++index) {
        uint64_t& word = lanes[slots[index]][lane] = 0;
        for (int byte = 0; byte < 4; ++byte) {
          const Place source = transposed_source(lane, index, byte);
          word |= std::to_integer<uint64_t>(rows[source.row][source.col]) << 8 * byte;
        }
      }
    });
  };
}

int ctas_of(const Instruction& instruction) { return instruction.has("cta_group::2") ? 2 : 1; }

// The CTAs that a thread's instruction acts on. A kernel must keep to one size of group.
std::span<Block> group_of(Block& block, int ctas) {
  if (block.tensor_group != ctas) throw Fault("tensor memory was allocated for another size of group");
  if (block.rank % ctas != 0) throw Fault("the second CTA of a pair issues it");
  return std::span(block.cluster->blocks).subspan(block.rank, ctas);
}

struct Memory {
  Block& block;

  uint8_t shared(uint32_t address) const {
    if (address >= block.shared.size()) throw Fault("the tile is outside shared memory");
    return static_cast<uint8_t>(block.shared[address]);
  }
  uint32_t& cell(int lane, int column) const {
    const size_t columns = block.tensor_memory.size() / kTensorLanes;
    if (lane >= kTensorLanes || static_cast<size_t>(column) >= columns)
      throw Fault("that tensor memory is not allocated");
    return block.tensor_memory[lane * columns + column];
  }
};

void run(const TensorMma& mma, std::span<Block> group) {
  std::vector<Line> columns(mma.n());
  for (Block& block : group) {
    Memory memory{block};
    for (int row = 0; row < kTensorLanes; ++row) {
      for (int col = 0; col < mma.n() && row % 32 == 0; ++col) {
        Memory holder{group[mma.holder_of(col)]};
        columns[col] = mma.line(memory, holder, true, col, row / 32);
      }
      const Line own = mma.line(memory, memory, false, row, row / 32);
      for (int col = 0; col < mma.n(); ++col) mma.add(memory, row, col, own, columns[col]);
    }
  }
}

// Calls body(lanes, operand) once for a whole warp, or for the one thread that must be alone.
template <class Body>
Action once(const Instruction& instruction, const Body& body) {
  return [=, whole_warp = instruction.has("aligned"), operands = instruction.operands](Lanes& lanes) {
    if (whole_warp && lanes.mask != kAllLanes) return false;
    if (!whole_warp && !std::has_single_bit(lanes.mask)) throw Fault("several threads issue it");
    body(lanes, [&](size_t index) { return lanes.address(operands.at(index), lanes.first()); });
    return true;
  };
}

// MMAs and copies run only when they are committed.
Action tensor_mma(const Instruction& instruction) {
  MmaKind kind = MmaKind::kF16;
  if (instruction.has("kind::mxf8f6f4") && instruction.has("block32")) kind = MmaKind::kMxf8f6f4;
  if (instruction.has("kind::mxf4") && instruction.has("block32")) kind = MmaKind::kMxf4;
  if (instruction.has("kind::mxf4nvf4") && instruction.has("block16")) kind = MmaKind::kMxf4Nvf4;
  const bool plain = kind == MmaKind::kF16;
  if (plain != instruction.has("kind::f16") || std::ranges::count(instruction.text, '[') != (plain ? 2 : 3)) return {};
  return once(instruction, [=, ctas = ctas_of(instruction)](Lanes& lanes, auto operand) {
    const auto word = [&](size_t index) { return static_cast<uint32_t>(operand(index)); };
    const TensorMma mma{kind,
                        word(0),
                        plain ? word(1) : operand(1),
                        operand(2),
                        word(3),
                        plain ? 0 : word(4),
                        plain ? 0 : word(5),
                        word(plain ? 4 : 6) % 2 == 1,
                        ctas};
    if (const char* fault = mma.fault()) throw Fault(fault);
    lanes.warp.tensor_mmas.add([mma, group = group_of(*lanes.warp.block, ctas)] { run(mma, group); });
  });
}

Action copy_scales(const Instruction& instruction) {
  if (!instruction.has("32x128b") || !instruction.has("warpx4")) return {};
  return once(instruction, [ctas = ctas_of(instruction)](Lanes& lanes, auto operand) {
    const SharedDescriptor from{operand(1)};
    if (!from.is_valid()) throw Fault("the descriptor is invalid");
    for (Block& block : group_of(*lanes.warp.block, ctas)) {
      lanes.warp.tensor_mmas.add([from, to = static_cast<uint32_t>(operand(0)), memory = Memory{block}] {
        for (int lane = 0; lane < kTensorLanes; ++lane) copy_to_lane(memory, to, from, lane);
      });
    }
  });
}

void finish(AsyncQueue& queue) {
  queue.commit();
  queue.wait(0);
}

Action commit(const Instruction& instruction) {
  return once(instruction, [multicast = instruction.has("multicast::cluster"), ctas = ctas_of(instruction)](
                               Lanes& lanes, auto operand) {
    group_of(*lanes.warp.block, ctas);
    finish(lanes.warp.tensor_mmas);
    for (uint32_t ranks = multicast ? operand(1) & 0xFFFF : 1U << lanes.warp.block->rank; ranks != 0;
         ranks &= ranks - 1) {
      CountingBarrier::at(lanes, in_rank(operand(0), std::countr_zero(ranks))).update(1, 0);
    }
  });
}

// The destination holds poison until the wait.
Action transfer(const Instruction& instruction) {
  const auto place_of = instruction.has("16x256b")   ? place_in_16x256b
                        : instruction.has("16x128b") ? place_in_16x128b
                        : instruction.has("32x32b")  ? place_in_32x32b
                                                     : nullptr;
  if (place_of == nullptr) return {};
  const bool loads = instruction.has("ld");
  return once(instruction, [=, slots = instruction.operands[loads ? 0 : 1].slots](Lanes& lanes, auto operand) {
    const auto address = static_cast<uint32_t>(operand(loads ? 1 : 0));
    if (lane_of(address) % (place_of == place_in_32x32b ? 32 : 16) != 0 ||
        lane_of(address) / 32 != static_cast<int>(lanes.warp.index % 4))
      throw Fault("those lanes are another warp's");
    for (int index = 0; index < 32 * std::ssize(slots); ++index) {
      const Place place = place_of(index % 32, index / 32);
      uint32_t& cell = Memory{*lanes.warp.block}.cell(lane_of(address) + place.row, column_of(address) + place.col);
      uint64_t& value = lanes[slots[index / 32]][index % 32];
      if (loads) {
        value = kPoison;
        lanes.warp.tensor_loads.add([&] { value = cell; });
      } else {
        cell = kPoison;
        lanes.warp.tensor_stores.add([&cell, value] { cell = static_cast<uint32_t>(value); });
      }
    }
  });
}

Action allocation(const Instruction& instruction) {
  return once(instruction, [verb = instruction.words[1], ctas = ctas_of(instruction)](Lanes& lanes, auto operand) {
    Block& block = *lanes.warp.block;
    if (verb == "relinquish_alloc_permit") return void(block.may_allocate = false);
    const size_t cells = static_cast<uint32_t>(operand(1)) * size_t{kTensorLanes};
    if (verb == "dealloc") {
      if (static_cast<uint32_t>(operand(0)) != 0 || cells != block.tensor_memory.size() || ctas != block.tensor_group)
        throw Fault("that was not allocated");
      return block.tensor_memory.clear();
    }
    const size_t columns = cells / kTensorLanes;
    if (!block.may_allocate || !block.tensor_memory.empty() || !std::has_single_bit(columns) || columns < 32 ||
        columns > kTensorColumns) {
      throw Fault("that cannot be allocated");
    }
    if (block.cluster->blocks.size() % ctas != 0) throw Fault("the cluster is not of whole pairs");
    block.tensor_memory.assign(cells, kPoison);
    block.tensor_group = ctas;
    std::memset(lanes.locate(Space::kShared, operand(0), 4, 4), 0, 4);
  });
}

}  // namespace

Action blackwell_action(const Instruction& instruction) {
  if (instruction.name() == "mma" && instruction.has("block_scale")) return scaled_warp_mma(instruction);
  if (instruction.name() == "ldmatrix" && instruction.has("b4x16_p64")) return load_spread_matrices(instruction);
  if (instruction.name() == "ldmatrix" && instruction.has("m16n16") && instruction.has("trans"))
    return load_transposed_bytes(instruction);
  if (instruction.name() != "tcgen05") return {};
  const std::string& verb = instruction.words[1];
  if (verb.starts_with("fence")) return [](Lanes&) { return true; };
  if (verb == "mma") return tensor_mma(instruction);
  if (verb == "cp") return copy_scales(instruction);
  if (verb == "commit") return commit(instruction);
  if (verb == "ld" || verb == "st") return transfer(instruction);
  if (verb.starts_with("wait")) {
    return once(instruction, [loads = verb == "wait::ld"](Lanes& lanes, auto) {
      finish(loads ? lanes.warp.tensor_loads : lanes.warp.tensor_stores);
    });
  }
  return verb.find("alloc") != std::string::npos ? allocation(instruction) : Action{};
}

}  // namespace blockscale::emulator
