// Loads, stores, atomics, asynchronous copies, and the barriers in shared memory that count them.
#include <algorithm>
#include <cstring>

#include "emulator/counting_barrier.h"
#include "emulator/elementwise.h"
#include "models/tensor_map.h"

namespace blockscale::emulator {
namespace {

using U = uint64_t;

Space space_of(const Instruction& instruction) {
  if (instruction.has("shared::cluster")) return Space::kClusterShared;
  if (instruction.has("shared") || instruction.has("shared::cta")) return Space::kShared;
  if (instruction.has("global") || instruction.has("const")) return Space::kGlobal;
  if (instruction.has("local")) return Space::kLocal;
  return instruction.has("param") ? Space::kParameter : Space::kGeneric;
}

Action transfer(const Instruction& instruction) {
  const bool loads = instruction.name() == "ld";
  const Operand place = instruction.operands[loads ? 1 : 0];
  const std::vector<int> slots = instruction.operands[loads ? 0 : 1].slots;
  const Type type = instruction.types[0];
  const bool polls = loads && (instruction.has("acquire") || instruction.has("relaxed"));
  return [=, space = space_of(instruction), bytes = size_t(type.bits / 8)](Lanes& lanes) {
    lanes.yields = polls;
    return lanes.each([&](int lane) {
      std::byte* data =
          lanes.locate(space, lanes.address(place, lane), bytes * slots.size(), bytes * slots.size(), lane);
      for (const int slot : slots) {
        U& value = lanes[slot][lane];
        loads ? std::memcpy(&value, data, bytes) : std::memcpy(data, &value, bytes);
        if (loads) value = type.extend(value);
        data += bytes;
      }
    });
  };
}

// A store that counts its bytes on a barrier.
Action send(const Instruction& instruction) {
  const auto bytes = static_cast<int>(instruction.operands[1].slots.size()) * instruction.types[0].bits / 8;
  return [store = transfer(instruction), barrier = instruction.operands[2], bytes](Lanes& lanes) {
    return store(lanes) &&
           lanes.each([&](int lane) { CountingBarrier::at(lanes, lanes.address(barrier, lane)).update(0, -bytes); });
  };
}

Action atomic(const Instruction& instruction) {
  const size_t first = instruction.name() == "atom" ? 1 : 0;
  const Type type = instruction.types[0];
  std::function<U(U, U)> combine;
  if (instruction.has("add")) combine = std::plus{};
  const bool compares = instruction.has("cas");
  if (instruction.has("exch") || compares) combine = [](U, U b) { return b; };
  if (instruction.has("or")) combine = std::bit_or{};
  if (instruction.has("max") && type.bits == 32) combine = [](U a, U b) { return std::max<int64_t>(a, b); };
  if (instruction.has("inc")) combine = [](U a, U b) { return a >= b ? 0 : a + 1; };
  if (!combine || type.kind == 'f') return {};
  return [=, space = space_of(instruction), operands = instruction.operands](Lanes& lanes) {
    return lanes.each([&](int lane) {
      std::byte* data = lanes.locate(space, lanes.address(operands[first], lane), type.bits / 8, type.bits / 8);
      U old = 0;
      std::memcpy(&old, data, type.bits / 8);
      const auto operand = [&](size_t index) { return type.extend(lanes[operands[first + index].slot()][lane]); };
      const U value = combine(type.extend(old), operand(compares ? 2 : 1));
      if (!compares || type.extend(old) == operand(1)) std::memcpy(data, &value, type.bits / 8);
      if (first == 1) lanes[operands[0].slot()][lane] = old;
    });
  };
}

Action convert_address(const Instruction& instruction) {
  return [space = space_of(instruction), back = instruction.has("to"), to = instruction.slot(0),
          from = instruction.slot(1)](Lanes& lanes) {
    U window = space == Space::kShared ? kSharedWindow : space == Space::kLocal ? kLocalWindow : 0;
    if (space == Space::kParameter) window = reinterpret_cast<uintptr_t>(lanes.warp.block->cluster->parameters);
    return lanes.each([&](int lane) { lanes[to][lane] = lanes[from][lane] + (back ? -window : window); });
  };
}

// Calls body(lanes, lane, operand), where operand(i) is the value or address that the i-th operand has in that lane.
template <class Body>
Action for_each_lane(const Instruction& instruction, Body body) {
  return [=, operands = instruction.operands](Lanes& lanes) {
    lanes.warp.copies.resize(32);
    return lanes.each(
        [&](int lane) { body(lanes, lane, [&](size_t index) { return lanes.address(operands.at(index), lane); }); });
  };
}

// Calls copy(there) for each block that receives, where there(address) is that block's twin of a shared address.
template <class Copy>
void for_each_receiver(bool multicast, U mask, Copy copy) {
  for (uint32_t ranks = multicast ? mask & 0xFFFF : 1; ranks != 0; ranks &= ranks - 1) {
    copy([&](U address) { return multicast ? in_rank(address, std::countr_zero(ranks)) : address; });
  }
}

Action tensor_copy(const Instruction& instruction) {
  const bool gathers = instruction.has("tile::gather4");
  const bool multicast = instruction.has("multicast::cluster");
  const std::vector<int> place = instruction.operands[1].slots;  // The map, then the coordinates.
  return for_each_lane(instruction, [=](Lanes& lanes, int lane, auto operand) {
    const auto& map = *reinterpret_cast<models::MapFields*>(lanes.locate(Space::kGeneric, operand(1), 128, 64));
    const auto coordinate = [&](size_t index) {
      return index + 1 < place.size() ? static_cast<int32_t>(lanes[place[index + 1]][lane]) : 0;
    };
    if (gathers ? map.rank != 2 || map.box[1] != 1 : map.rank + 1 != place.size() || map.box[2] != 1)
      throw Fault("the map is not for this instruction");
    if (coordinate(0) % (map.padded ? 128 : 16) != 0) throw Fault("the first coordinate is misaligned");
    const uint32_t rows = gathers ? 4 : map.box[1];
    for_each_receiver(multicast, multicast ? operand(3) : 0, [&](auto there) {
      const auto first = static_cast<uint32_t>(there(operand(0)));
      std::byte* const to = lanes.locate(Space::kClusterShared, first, size_t{rows} * map.box[0], 128);
      for (uint32_t row = 0; row < rows; ++row) {
        map.load_row(
            first + row * map.box[0], coordinate(0), gathers ? coordinate(1 + row) : int64_t{coordinate(1)} + row,
            gathers ? 0 : coordinate(2),
            [&](const uint8_t* from) {
              return static_cast<uint8_t>(*lanes.locate(Space::kGlobal, reinterpret_cast<U>(from), 1, 1));
            },
            [&](uint32_t address, uint8_t byte) { to[address - first] = std::byte{byte}; });
      }
      CountingBarrier::at(lanes, there(operand(2))).update(0, -int64_t{rows} * map.signalled_row_bytes());
    });
  });
}

// It reads shared memory only when it is waited for.
Action tensor_store(const Instruction& instruction) {
  const std::vector<int> place = instruction.operands[0].slots;  // The map, then the coordinates.
  return for_each_lane(instruction, [=](Lanes& lanes, int lane, auto operand) {
    const auto map = *reinterpret_cast<models::MapFields*>(lanes.locate(Space::kGeneric, operand(0), 128, 64));
    if (map.rank != 3 || place.size() != 4 || map.box[2] != 1 || lanes[place[3]][lane] != 0)
      throw Fault("the map is not for this instruction");
    const auto first = static_cast<uint32_t>(operand(1));
    const std::byte* const from = lanes.locate(Space::kShared, first, size_t{map.box[1]} * map.box[0], 128);
    const U first_col = static_cast<uint32_t>(lanes[place[1]][lane]);
    const U first_row = static_cast<uint32_t>(lanes[place[2]][lane]);
    lanes.warp.copies[lane].add([=] {
      for (uint32_t at = 0; at < map.box[1] * map.box[0]; ++at) {
        const U row = first_row + at / map.box[0];
        const U col = first_col + at % map.box[0];
        if (row >= map.extents[1] || col >= map.extents[0]) continue;
        const U to = reinterpret_cast<U>(map.address) + row * map.strides_bytes[1] + col;
        if (!global_memory().holds(to, 1)) throw Fault("a box is stored outside any allocation");
        *reinterpret_cast<std::byte*>(to) = from[map.swizzled(first + at) - first];
      }
    });
  });
}

// It lands at once, which is the worst for a reader of the old contents. The barrier guards the other side.
Action bulk_copy(const Instruction& instruction) {
  if (instruction.has("tensor") && instruction.has("bulk_group")) return tensor_store(instruction);
  if (!instruction.has("mbarrier::complete_tx::bytes")) return {};
  if (instruction.has("tensor")) return tensor_copy(instruction);
  return for_each_lane(instruction,
                       [multicast = instruction.has("multicast::cluster")](Lanes& lanes, int, auto operand) {
                         const auto bytes = static_cast<uint32_t>(operand(2));
                         if (bytes % 16 != 0) throw Fault("the size is no multiple of 16");
                         for_each_receiver(multicast, multicast ? operand(4) : 0, [&](auto there) {
                           std::memcpy(lanes.locate(Space::kClusterShared, there(operand(0)), bytes, 16),
                                       lanes.locate(Space::kGlobal, operand(1), bytes, 16), bytes);
                           CountingBarrier::at(lanes, there(operand(3))).update(0, -int64_t{bytes});
                         });
                       });
}

// The destination holds poison until the copy is waited for.
Action small_copy(const Instruction& instruction) {
  // A last operand is the predicate `z`, which leaves the source unread, or else how many of its bytes to read.
  const bool may_ignore = instruction.text.ends_with(", z");
  const bool has_size = instruction.operands.size() == 4 && !may_ignore;
  return for_each_lane(instruction, [=](Lanes& lanes, int lane, auto operand) {
    const auto bytes = static_cast<uint32_t>(operand(2));
    std::byte* const to = lanes.locate(Space::kShared, operand(0), bytes, bytes);
    std::array<std::byte, 16> data{};
    const uint32_t read = has_size ? static_cast<uint32_t>(operand(3)) : may_ignore && operand(3) % 2 != 0 ? 0 : bytes;
    if (read > bytes) throw Fault("the source's size exceeds the copy's");
    if (read != 0) std::memcpy(&data, lanes.locate(Space::kGlobal, operand(1), read, bytes), read);
    std::memset(to, 0xFF, bytes);
    lanes.warp.copies[lane].add([=] { std::memcpy(to, &data, bytes); });
  });
}

Action copy(const Instruction& instruction) {
  // Bulk copies have groups of their own on the hardware. Here they share those of the small ones.
  const bool groups = instruction.has("commit_group") || instruction.has("wait_group");
  if (instruction.has("bulk") && !groups) return bulk_copy(instruction);
  if (instruction.has("cg") || instruction.has("ca")) return small_copy(instruction);
  const bool arrives = instruction.has("noinc");
  const bool commits = !instruction.has("wait_group");
  const bool waits = !instruction.has("commit_group");
  return for_each_lane(instruction, [=](Lanes& lanes, int lane, auto operand) {
    if (commits) lanes.warp.copies[lane].commit();
    if (waits) lanes.warp.copies[lane].wait(commits ? 0 : operand(0));
    if (arrives) CountingBarrier::at(lanes, operand(0)).update(1, 0);
  });
}

Action counting_barrier(const Instruction& instruction) {
  if (instruction.has("init")) {
    return for_each_lane(instruction, [](Lanes& lanes, int, auto operand) {
      const auto count = static_cast<uint16_t>(operand(1));
      *reinterpret_cast<CountingBarrier*>(lanes.locate(Space::kShared, operand(0), 8, 8)) = {0, count, count, 0, 0};
    });
  }
  if (instruction.has("arrive")) {
    return for_each_lane(instruction, [expects = instruction.has("expect_tx")](Lanes& lanes, int, auto operand) {
      CountingBarrier::at(lanes, operand(1)).update(1, expects ? static_cast<uint32_t>(operand(2)) : 0);
    });
  }
  if (instruction.has("complete_tx")) {
    return for_each_lane(instruction, [](Lanes& lanes, int, auto operand) {
      CountingBarrier::at(lanes, operand(0)).update(0, -int64_t{static_cast<uint32_t>(operand(1))});
    });
  }
  if (instruction.has("test_wait") && instruction.has("parity")) {
    return for_each_lane(instruction, [passed = instruction.slot(0)](Lanes& lanes, int lane, auto operand) {
      lanes[passed][lane] = CountingBarrier::at(lanes, operand(1)).phase != operand(2) % 2 ? 1 : 0;
    });
  }
  if (!instruction.has("try_wait") || !instruction.has("parity")) return {};
  return [operands = instruction.operands](Lanes& lanes) {
    bool done = true;
    lanes.each([&](int lane) {
      done = done &&
             CountingBarrier::at(lanes, lanes.address(operands[1], lane)).phase != lanes[operands[2].slot()][lane] % 2;
    });
    return done && lanes.each([&](int lane) { lanes[operands[0].slot()][lane] = 1; });
  };
}

}  // namespace

Action memory_action(const Instruction& instruction) {
  const std::string& name = instruction.name();
  if (name == "prefetch" || instruction.has("prefetch") || name == "createpolicy") return [](Lanes&) { return true; };
  if (name == "discard") {
    return for_each_lane(instruction, [](Lanes& lanes, int, auto operand) {
      std::memset(lanes.locate(Space::kGlobal, operand(0), 128, 128), 0xFF, 128);
    });
  }
  if (name == "st" && instruction.has("async")) return send(instruction);
  if (name == "ld" || name == "st") return transfer(instruction);
  if (name == "atom" || name == "red") return atomic(instruction);
  if (name == "cvta") return convert_address(instruction);
  if (name == "mapa") return elementwise(instruction, [](U address, U rank, U, U) { return in_rank(address, rank); });
  if (name == "cp") return copy(instruction);
  if (name == "mbarrier") return counting_barrier(instruction);
  return {};
}

}  // namespace blockscale::emulator
