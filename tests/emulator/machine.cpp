#include "emulator/machine.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/math.h"
#include "formats/ieee_scope.h"

namespace blockscale::emulator {
namespace {

constexpr std::byte kPoison{0xFF};

uint64_t instructions_tried = 0;

uint64_t special_register(const std::string& name, const Launch& launch, uint32_t block, uint32_t thread) {
  if (name == "%tid.x") return thread;
  if (name == "%ctaid.x") return block;
  if (name == "%ntid.x") return launch.threads;
  if (name == "%nctaid.x") return launch.blocks;
  if (name == "%smid") return block;
  if (name == "%laneid") return thread % 32;
  if (name == "%lanemask_lt") return (1U << thread % 32) - 1;
  if (name == "%cluster_ctarank") return block % launch.cluster_blocks;
  if (name.ends_with(".y") || name.ends_with(".z")) return name.starts_with("%n") ? 1 : 0;
  throw Fault("there is no model of " + name);
}

void preset_slots(const Launch& launch, uint32_t block, Warp& warp) {
  for (const Preset& preset : launch.program->presets) {
    const uint64_t rank = preset.kind == Preset::Kind::kShared ? warp.block->rank << kRankShift : 0;
    warp.slots[preset.slot].fill(preset.value + rank);
    for (uint32_t lane = 0; lane < 32 && preset.kind == Preset::Kind::kSpecial; ++lane) {
      warp.slots[preset.slot][lane] = special_register(preset.special, launch, block, 32 * warp.index + lane);
    }
  }
}

void retire(Warp& warp, uint32_t lanes) {
  Block& block = *warp.block;
  warp.live_lanes &= ~lanes;
  block.live_threads -= std::popcount(lanes);
  if (block.live_threads == 0 && !block.tensor_memory.empty()) throw Fault("tensor memory is not freed");
  if (block.barriers[0].arrived != 0) block.barriers[0].arrive(0, block.live_threads);
}

enum class Outcome : uint8_t { kStuck, kMoved, kYielded };

// Runs a group until it waits, splits or exits, or reaches `rejoin`, where other lanes are.
Outcome run_group(const Program& program, Warp& warp, size_t index, size_t rejoin) {
  Warp::Group& group = warp.groups[index];
  for (Outcome outcome = Outcome::kStuck;; outcome = Outcome::kMoved) {
    if (outcome == Outcome::kMoved && group.at >= rejoin) return outcome;
    const Instruction& instruction = program.instructions.at(group.at);
    ++instructions_tried;
    Lanes lanes{warp, group, group.lanes};
    if (instruction.guard >= 0) {
      lanes.each([&](int lane) {
        if ((lanes[instruction.guard][lane] % 2 == 1) == instruction.guard_negated) lanes.mask &= ~(1U << lane);
      });
    }
    if (lanes.mask != 0 && instruction.action) {
      instruction.reached = true;
      if (!instruction.action(lanes)) return lanes.yields ? Outcome::kYielded : outcome;
    } else if (lanes.mask == group.lanes && instruction.target >= 0) {
      group.at = instruction.target;
      continue;
    }
    ++group.at;
    if (lanes.yields) return Outcome::kYielded;
    if (lanes.mask == 0 || instruction.action) continue;
    group.lanes &= ~lanes.mask;
    if (instruction.target < 0) {
      retire(warp, lanes.mask);
    } else {
      warp.groups.push_back({static_cast<size_t>(instruction.target), lanes.mask});
    }
    return Outcome::kMoved;
  }
}

void merge_groups(std::vector<Warp::Group>& groups) {
  std::ranges::sort(groups, {}, [](const Warp::Group& group) { return std::pair(group.at, group.awaited_generation); });
  for (size_t index = groups.size(); index-- > 1;) {
    Warp::Group& earlier = groups[index - 1];
    if (earlier.at != groups[index].at || earlier.awaited_generation != groups[index].awaited_generation) continue;
    earlier.lanes |= std::exchange(groups[index].lanes, 0);
  }
  std::erase_if(groups, [](const Warp::Group& group) { return group.lanes == 0; });
}

// The lanes that are furthest behind go first, which brings the paths of a branch together again.
bool run_warp(const Program& program, Warp& warp) {
  bool moved = false;
  for (size_t index = 0; index < warp.groups.size();) {
    const size_t rejoin = index + 1 < warp.groups.size() ? warp.groups[index + 1].at : program.instructions.size();
    Outcome outcome = Outcome::kStuck;
    try {
      outcome = run_group(program, warp, index, rejoin);
    } catch (const Fault& fault) {
      throw Fault(
          fmt::format("{}, in warp {} at: {}", fault.what(), warp.index,
                      program.instructions[std::min(warp.groups[index].at, program.instructions.size() - 1)].text));
    }
    moved = moved || outcome != Outcome::kStuck;
    index = outcome == Outcome::kMoved ? 0 : index + 1;
    if (outcome != Outcome::kStuck) merge_groups(warp.groups);
  }
  return moved;
}

void run_cluster(const Launch& launch, uint32_t first_block, std::byte* parameters) {
  const uint32_t blocks = launch.cluster_blocks;
  const Program& program = *launch.program;
  const uint32_t block_warps = ceil_div(launch.threads, 32);
  static std::vector<std::array<uint64_t, 32>> slots;  // Kept, since clearing it would take longer than running.
  slots.resize(std::max(slots.size(), size_t{blocks} * block_warps * program.slots));

  Cluster cluster{std::vector<Block>(blocks), {}, parameters};
  std::vector<Warp*> warps;
  for (uint32_t index = 0; index < blocks; ++index) {
    Block& block = cluster.blocks[index];
    block = {&cluster, index, launch.threads};
    block.shared.assign(program.dynamic_shared_start + launch.dynamic_shared_bytes, kPoison);
    block.warps.resize(block_warps);
    for (uint32_t number = 0; number < block_warps; ++number) {
      const uint32_t lanes = kAllLanes >> (32 - std::min(32U, launch.threads - 32 * number));
      Warp& warp = block.warps[number];
      warp = {
          &block, number, lanes, {{0, lanes}}, std::span(slots).subspan(warps.size() * program.slots, program.slots)};
      warp.local.assign(size_t{32} * program.local_bytes, kPoison);
      preset_slots(launch, first_block + index, warp);
      warps.push_back(&warp);
    }
  }
  if (first_block / blocks % 2 == 1) std::ranges::reverse(warps);

  while (!warps.empty()) {
    bool moved = false;
    for (Warp* warp : warps) moved = run_warp(program, *warp) || moved;
    std::erase_if(warps, [](const Warp* warp) { return warp->groups.empty(); });
    if (moved || warps.empty()) continue;
    std::string waits;
    for (const Warp* warp : warps) {
      waits += fmt::format("\n  block {} of the cluster, warp {}: {}", warp->block->rank, warp->index,
                           program.instructions[warp->groups[0].at].text);
    }
    throw Fault("deadlock" + waits);
  }
}

}  // namespace

std::byte* GlobalMemory::allocate(size_t bytes) {
  auto* data = static_cast<std::byte*>(std::aligned_alloc(256, round_up(bytes + 1, 256)));
  if (data != nullptr) ends_[reinterpret_cast<uintptr_t>(data)] = reinterpret_cast<uintptr_t>(data) + bytes;
  return data;
}

void GlobalMemory::release(void* data) {
  ends_.erase(reinterpret_cast<uintptr_t>(data));
  recent_ = {};
  std::free(data);
}

bool GlobalMemory::holds(uint64_t address, size_t bytes) {
  if (address < recent_.first || address >= recent_.second) {
    const auto next = ends_.upper_bound(address);
    if (next == ends_.begin()) return false;
    recent_ = *std::prev(next);
  }
  return address < recent_.second && address + bytes <= recent_.second;
}

GlobalMemory& global_memory() {
  static auto* memory = new GlobalMemory;  // Static objects free theirs after main.
  return *memory;
}

void AsyncQueue::wait(size_t pending_groups) {
  for (; groups.size() > pending_groups + 1; groups.pop_front()) {
    for (const auto& work : groups.front()) work();
  }
}

void Barrier::arrive(uint32_t threads, uint32_t expected) {
  arrived += threads;
  if (arrived < expected) return;
  arrived = 0;
  ++generation;
}

std::byte* Lanes::locate(Space space, uint64_t address, size_t bytes, size_t alignment, int lane) const {
  if (address % alignment != 0) throw Fault(fmt::format("{:#x} is not aligned to {}", address, alignment));
  if (space == Space::kGeneric && (address & (kSharedWindow | kLocalWindow)) != 0) {
    space = (address & kSharedWindow) != 0 ? Space::kClusterShared : Space::kLocal;
  }
  Cluster& cluster = *warp.block->cluster;
  const auto low = static_cast<uint32_t>(address);
  if (space == Space::kShared || space == Space::kClusterShared) {
    const uint32_t rank = low >> kRankShift;
    const uint32_t offset = low - (rank << kRankShift);
    const bool reachable = space == Space::kShared ? rank == warp.block->rank : rank < cluster.blocks.size();
    if (!reachable || offset < kFirstSharedByte || offset + bytes > warp.block->shared.size()) {
      throw Fault(fmt::format("{:#x} is outside shared memory", low));
    }
    if (cluster.blocks[rank].live_threads == 0) throw Fault("the block whose shared memory this is has exited");
    return &cluster.blocks[rank].shared[offset];
  }
  if (space == Space::kLocal) {
    if (low + bytes > warp.local.size() / 32) throw Fault(fmt::format("{:#x} is outside local memory", low));
    return &warp.local[lane * (warp.local.size() / 32) + low];
  }
  if (space == Space::kParameter) address += reinterpret_cast<uintptr_t>(cluster.parameters);
  if (!global_memory().holds(address, bytes)) throw Fault(fmt::format("{:#x} is in no allocation", address));
  return std::bit_cast<std::byte*>(address);
}

uint64_t run(const Launch& launch) {
  const IeeeScope ieee;
  std::byte* const parameters = global_memory().allocate(launch.parameters.size());
  std::ranges::copy(launch.parameters, parameters);
  for (uint32_t first = 0; first < launch.blocks; first += launch.cluster_blocks)
    run_cluster(launch, first, parameters);
  global_memory().release(parameters);
  return std::exchange(instructions_tried, 0);
}

}  // namespace blockscale::emulator
