// A kernel's PTX, parsed. Registers, constants and special registers all live in numbered slots.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace blockscale::emulator {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// As in "s32", "bf16x2" or "pred". `bits` is 0 for a word that is no type.
struct Type {
  char kind = 'b';
  int bits = 0;

  static Type named(std::string_view word);
  uint64_t mask() const { return bits == 64 ? ~uint64_t{0} : (uint64_t{1} << bits) - 1; }
  // To 64 bits, by its sign if it has one. A slot's bits above its type mean nothing.
  uint64_t extend(uint64_t value) const {
    return kind == 's' ? static_cast<int64_t>(value << (64 - bits)) >> (64 - bits) : value & mask();
  }
};

struct Operand {
  std::vector<int> slots;  // Several for {a, b} and for a|b.
  int64_t offset = 0;      // Of an address.
  bool negated = false;

  int slot() const { return slots[0]; }
};

class Lanes;
// Returns false, having done nothing, if the lanes must wait.
using Action = std::function<bool(Lanes&)>;

struct Instruction {
  std::string text;
  std::vector<std::string> words;  // The opcode, cut at its dots.
  std::vector<Type> types;
  std::vector<Operand> operands;
  int guard = -1;
  bool guard_negated = false;
  int target = -1;  // Of a branch.
  Action action;
  mutable bool reached = false;  // Whether any lane has run it, in any launch.

  const std::string& name() const { return words[0]; }
  bool has(std::string_view word) const;
  int slot(size_t operand) const { return operands.at(operand).slot(); }
};

// A value that a slot has from the start.
struct Preset {
  enum class Kind : uint8_t { kConstant, kShared, kSpecial };
  int slot;
  Kind kind;
  uint64_t value;
  std::string special;
};

// Shared memory starts with a kilobyte that belongs to the system.
inline constexpr uint32_t kFirstSharedByte = 1024;

struct Program {
  std::string name;
  std::vector<Instruction> instructions;
  std::vector<Preset> presets;
  int slots = 0;
  std::vector<std::pair<size_t, size_t>> parameters;  // Offsets and sizes.
  uint32_t dynamic_shared_start = kFirstSharedByte;
  uint32_t local_bytes = 0;
  uint32_t most_threads = 1024;
};

// Finds the kernel of that mangled name among the folder's PTX files.
Program load_program(const std::filesystem::path& folder, const std::string& name);

// Each returns an empty action for an instruction that is not of its kind.
Action integer_action(const Instruction& instruction);
Action float_action(const Instruction& instruction);
Action memory_action(const Instruction& instruction);
Action collective_action(const Instruction& instruction);
Action blackwell_action(const Instruction& instruction);
Action tensor_core_action(const Instruction& instruction);

}  // namespace blockscale::emulator
