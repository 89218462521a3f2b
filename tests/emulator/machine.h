// The emulated GPU: its memories, and blocks of warps that run one at a time, each until it must wait.
//
// That is the most uneven schedule there is, and asynchronous work is made to finish as late as PTX allows, so a
// missing barrier or wait gives a wrong result. Memory is sequentially consistent, so a missing fence does not.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <deque>
#include <span>

#include "emulator/program.h"

namespace blockscale::emulator {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// Tags that make a generic address of a shared or a local one.
inline constexpr uint64_t kSharedWindow = uint64_t{1} << 62;
inline constexpr uint64_t kLocalWindow = uint64_t{1} << 61;
inline constexpr int kRankShift = 24;  // A shared address holds its block's rank in the cluster.

class GlobalMemory {
 public:
  std::byte* allocate(size_t bytes);
  void release(void* data);
  bool holds(uint64_t address, size_t bytes);

 private:
  std::map<uint64_t, uint64_t> ends_;
  std::pair<uint64_t, uint64_t> recent_;
};

GlobalMemory& global_memory();

// Work that lands when it is waited for, in groups that are committed one after another.
struct AsyncQueue {
  std::deque<std::vector<std::function<void()>>> groups{1};  // The last is still open.

  void add(std::function<void()> work) { groups.back().push_back(std::move(work)); }
  void commit() { groups.emplace_back(); }
  void wait(size_t pending_groups);
};

struct Barrier {
  uint32_t arrived = 0;
  uint64_t generation = 0;

  void arrive(uint32_t threads, uint32_t expected);
};

struct Block;

struct Warp {
  // Lanes that are at the same instruction.
  struct Group {
    size_t at;
    uint32_t lanes;
    uint64_t awaited_generation = 0;  // Not 0 once they have arrived at a barrier.
  };

  Block* block = nullptr;
  uint32_t index = 0;
  uint32_t live_lanes = 0;
  std::vector<Group> groups;
  std::span<std::array<uint64_t, 32>> slots;
  std::vector<std::byte> local;
  std::vector<AsyncQueue> copies;  // By lane.
  AsyncQueue wgmmas;
  AsyncQueue tensor_mmas;  // And tcgen05.cp.
  AsyncQueue tensor_loads;
  AsyncQueue tensor_stores;
  uint64_t cluster_generation = 0;
  size_t caller = 0;  // The instruction.
};

struct Cluster;

struct Block {
  Cluster* cluster = nullptr;
  uint32_t rank = 0;
  uint32_t live_threads = 0;
  std::vector<std::byte> shared;
  std::array<Barrier, 16> barriers;
  std::vector<Warp> warps;
  std::vector<uint32_t> tensor_memory;  // [lane][column], as many columns as are allocated.
  int tensor_group = 0;                 // This many CTAs allocated it together.
  bool may_allocate = true;
};

struct Cluster {
  std::vector<Block> blocks;
  Barrier barrier;
  std::byte* parameters = nullptr;
};

enum class Space : uint8_t { kGeneric, kGlobal, kShared, kClusterShared, kLocal, kParameter };

// What an instruction works on: those lanes of a group whose guard holds.
class Lanes {
 public:
  Warp& warp;
  Warp::Group& group;
  uint32_t mask;
  bool yields = false;  // Set by a load that another warp's store may be awaited through.

  std::array<uint64_t, 32>& operator[](int slot) const { return warp.slots[slot]; }
  int first() const { return std::countr_zero(mask); }
  // Whether all the lanes of `members` that have not exited are here.
  bool converged(uint64_t members = kAllLanes) const { return (members & warp.live_lanes & ~mask) == 0; }

  template <class Visit>
  bool each(Visit visit) const {
    for (uint32_t left = mask; left != 0; left &= left - 1) visit(std::countr_zero(left));
    return true;
  }

  uint64_t address(const Operand& operand, int lane) const { return (*this)[operand.slot()][lane] + operand.offset; }
  // Faults unless the bytes exist and are aligned.
  std::byte* locate(Space space, uint64_t address, size_t bytes, size_t alignment, int lane = 0) const;
};

struct Launch {
  const Program* program;
  uint32_t blocks;
  uint32_t threads;
  uint32_t cluster_blocks;
  size_t dynamic_shared_bytes;
  std::vector<std::byte> parameters;
};

// Returns how many instructions its warps tried. Throws a Fault on a bad access, a trap or a deadlock.
uint64_t run(const Launch& launch);

}  // namespace blockscale::emulator
