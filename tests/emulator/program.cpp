#include "emulator/program.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <ranges>
#include <utility>

#include "base/math.h"
#include "emulator/machine.h"

namespace blockscale::emulator {
namespace {

using std::string;
using std::string_view;

string_view trim(string_view text) {
  const size_t first = text.find_first_not_of(" \t\n");
  return first == string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t\n") - first + 1);
}

// Does not cut inside braces or brackets, and drops empty pieces.
std::vector<string> split(string_view text, string_view separators) {
  std::vector<string> pieces;
  int depth = 0;
  for (size_t first = 0, at = 0; at <= text.size(); ++at) {
    if (at < text.size()) depth += text[at] == '{' || text[at] == '[' ? 1 : text[at] == '}' || text[at] == ']' ? -1 : 0;
    if (at < text.size() && (depth != 0 || separators.find(text[at]) == string_view::npos)) continue;
    if (const string_view piece = trim(text.substr(first, at - first)); !piece.empty()) pieces.emplace_back(piece);
    first = at + 1;
  }
  return pieces;
}

// The name of an anonymous namespace differs from one compilation to the next, after its file's name.
string without_hashes(string name) {
  for (size_t at = 0; (at = name.find("_GLOBAL__N__", at)) != string::npos; ++at) {
    const size_t digits = name.find_last_not_of("0123456789", at - 1) + 1;
    const size_t length = std::stoul(name.substr(digits, at - digits)) % 100;  // "sm90" may come before it.
    const string space = name.substr(at, length);
    name.replace(at - 2, length + 2, space.substr(21, space.rfind("_cu_") - 21));
  }
  return name;
}

string read_without_comments(const std::filesystem::path& path) {
  std::ifstream file(path);
  string text;
  for (string line; std::getline(file, line);) text += line.substr(0, line.find("//")) + '\n';
  return text;
}

struct Variable {
  string name;
  size_t alignment = 1;
  size_t bytes = 0;

  // As in ".shared .align 4 .b8 name[64]".
  explicit Variable(string_view declaration) {
    const std::vector<string> words = split(declaration.substr(0, declaration.find('=')), " \t\n");
    size_t stated = 1;
    for (size_t index = 0; index + 1 < words.size(); ++index) {
      if (words[index] == ".align" && words[index - 1] != ".ptr") stated = std::stoul(words[index + 1]);
      if (const Type type = Type::named(words[index].substr(1)); type.bits != 0) bytes = type.bits / 8;
    }
    alignment = std::max(stated, bytes);
    const size_t bracket = words.back().find('[');
    name = words.back().substr(0, bracket);
    if (bracket != string::npos) bytes *= std::strtoul(&words.back()[bracket + 1], nullptr, 10);
  }
};

class Parser {
 public:
  Parser(const string& module, size_t entry) : module_(module) {
    const size_t open = module.find('(', entry);
    const size_t close = module.find(')', open);
    const size_t body = module.find('{', close);
    program_.name = trim(module.substr(entry, open - entry));
    size_t offset = 0;
    for (const string& declaration : split(module.substr(open + 1, close - open - 1), ",")) {
      const Variable parameter(declaration);
      offset = round_up(offset, parameter.alignment);
      symbols_[parameter.name] = preset(Preset::Kind::kConstant, offset);
      program_.parameters.emplace_back(offset, parameter.bytes);
      offset += parameter.bytes;
    }
    if (const size_t bound = module.find(".maxntid", close); bound < body) {
      program_.most_threads = std::stoul(module.substr(bound + 8, 8));
    }
    parse_body(body);
    parse_functions();
  }

  Program finish() {
    program_.dynamic_shared_start = round_up(shared_end_, dynamic_alignment_);
    for (const int slot : dynamic_slots_) {
      program_.presets.push_back({slot, Preset::Kind::kShared, program_.dynamic_shared_start});
    }
    for (Instruction& instruction : program_.instructions) {
      if (instruction.action || instruction.target >= 0 || instruction.name() == "ret" || instruction.name() == "exit")
        continue;
      for (const auto make :
           {collective_action, blackwell_action, tensor_core_action, memory_action, float_action, integer_action}) {
        if (!instruction.action) instruction.action = make(instruction);
      }
      if (!instruction.action) throw Fault("there is no model of: " + instruction.text);
    }
    return std::move(program_);
  }

 private:
  struct Scope {
    std::map<string, int> registers;
    std::map<string, int> labels;
    std::vector<std::pair<size_t, string>> branches;
  };

  // Those that the kernel calls follow its own code. They may call none themselves, and only whole warps call them.
  void parse_functions() {
    for (const auto& [name, calls] : std::exchange(calls_, {})) {
      size_t body = 0;
      do {  // Past any declaration.
        body = module_.find(name + "(", body);
        if (body == string::npos) throw Fault("there is no function " + name);
        body = module_.find_first_of("{;", body);
      } while (module_[body] == ';');
      const size_t first = program_.instructions.size();
      std::erase_if(symbols_, [](const auto& symbol) { return symbol.first.starts_with('%'); });
      parse_body(body);
      if (!calls_.empty()) throw Fault("there is no model of a call within a call");
      for (const size_t call : calls) {
        program_.instructions[call].action = [first](Lanes& lanes) {
          if (lanes.converged()) lanes.warp.caller = std::exchange(lanes.group.at, first - 1);
          return lanes.converged();
        };
      }
      for (Instruction& instruction : std::span(program_.instructions).subspan(first)) {
        if (instruction.name() != "ret") continue;
        instruction.action = [](Lanes& lanes) {
          if (lanes.converged()) lanes.group.at = lanes.warp.caller;
          return lanes.converged();
        };
      }
    }
  }

  // A call's "param2" and its function's "NAME_param_2" are one place in local memory, and so are the two results.
  bool bind_call_parameter(const string& name) {
    constexpr uint32_t kMostBytes = 64;
    if (name.starts_with(program_.name)) return false;
    const string key =
        name.ends_with("retval0") ? "result" : "argument " + name.substr(name.find_last_not_of("0123456789") + 1);
    if (!symbols_.contains(key)) {
      program_.local_bytes = round_up(program_.local_bytes, kMostBytes) + kMostBytes;
      symbols_[key] = preset(Preset::Kind::kConstant, program_.local_bytes - kMostBytes);
    }
    symbols_[name] = symbols_[key];
    return true;
  }

  void parse_body(size_t at) {
    do {
      at = module_.find_first_not_of(" \t\n", at);
      const size_t word_end = module_.find_first_of(" \t\n.;:", at);
      if (module_[at] == '{') {
        scopes_.emplace_back();
        ++at;
      } else if (module_[at] == '}') {
        close_scope();
        ++at;
      } else if (module_[word_end] == ':') {
        scopes_.back().labels[module_.substr(at, word_end - at)] = static_cast<int>(program_.instructions.size());
        at = word_end + 1;
      } else {
        const size_t end = module_.find(';', at);
        const string_view statement = string_view(module_).substr(at, end - at);
        statement.starts_with('.') ? declare(statement) : parse_instruction(statement);
        at = end + 1;
      }
    } while (!scopes_.empty());
  }

  void close_scope() {
    const Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (const auto& branch : scope.branches) {
      if (scope.labels.contains(branch.second)) {
        program_.instructions[branch.first].target = scope.labels.at(branch.second);
      } else {
        scopes_.at(scopes_.size() - 1).branches.push_back(branch);
      }
    }
  }

  void declare(string_view statement) {
    if (statement.starts_with(".reg")) {
      for (const string& name : split(statement, " \t,")) {
        if (!name.starts_with('.') && !name.ends_with('>')) scopes_.back().registers[name] = program_.slots++;
      }
    } else if (!statement.starts_with(".pragma") && !statement.starts_with(".param")) {
      place(statement);
    }
  }

  int place(string_view declaration) {
    const Variable variable(declaration);
    int& slot = symbols_[variable.name];
    if (declaration.starts_with(".extern .shared")) {
      dynamic_alignment_ = std::max<uint32_t>(dynamic_alignment_, variable.alignment);
      return slot = dynamic_slots_.emplace_back(program_.slots++);
    }
    const bool shared = declaration.starts_with(".shared");
    if (shared || declaration.starts_with(".local")) {
      uint32_t& end = shared ? shared_end_ : program_.local_bytes;
      end = round_up(end, variable.alignment) + variable.bytes;
      return slot = preset(shared ? Preset::Kind::kShared : Preset::Kind::kConstant, end - variable.bytes);
    }
    static std::map<std::pair<const string*, string>, std::byte*> globals;  // A module's kernels share them.
    std::byte*& global = globals[{&module_, variable.name}];
    if (global == nullptr) std::memset(global = global_memory().allocate(variable.bytes), 0, variable.bytes);
    std::byte* data = global;
    slot = preset(Preset::Kind::kConstant, reinterpret_cast<uintptr_t>(data));
    if (const size_t brace = declaration.find('{'); brace != string_view::npos) {
      for (const string& byte : split(declaration.substr(brace + 1, declaration.size() - brace - 2), ",")) {
        *data++ = static_cast<std::byte>(std::stoi(byte));
      }
    }
    return slot;
  }

  void parse_instruction(string_view statement) {
    Instruction& instruction = program_.instructions.emplace_back();
    instruction.text = statement;
    const auto take_word = [&] {
      const string_view word = statement.substr(0, statement.find_first_of(" \t\n{"));
      statement = trim(statement.substr(word.size()));
      return word;
    };
    if (statement.starts_with('@')) {
      const Operand guard = parse_operand(take_word().substr(1));
      instruction.guard = guard.slot();
      instruction.guard_negated = guard.negated;
    }
    instruction.words = split(take_word(), ".");
    for (const string& word : instruction.words) {
      if (const Type type = Type::named(word); type.bits != 0) instruction.types.push_back(type);
    }
    if (instruction.name() == "bra") {
      scopes_.back().branches.emplace_back(program_.instructions.size() - 1, statement);
      return;
    }
    if (instruction.name() == "call") {
      const string_view name = trim(statement.substr(statement.starts_with('(') ? statement.find(',') + 1 : 0));
      calls_[string(trim(name.substr(0, name.find(','))))].push_back(program_.instructions.size() - 1);
      return;
    }
    if (const size_t open = statement.find('['); instruction.has("param") && open != string_view::npos) {
      const string name(statement.substr(open + 1, statement.find_first_of("+]", open) - open - 1));
      if (!name.starts_with('%') && bind_call_parameter(name))
        std::ranges::replace(instruction.words, string("param"), string("local"));
    }
    for (const string& operand : split(statement, ",")) instruction.operands.push_back(parse_operand(operand));
  }

  Operand parse_operand(string_view text) {
    Operand operand{.negated = text.starts_with('!')};
    if (text.ends_with("}]")) {  // A tensor map and its coordinates.
      const std::vector<string> parts = split(text.substr(1, text.size() - 2), ",");
      operand = parse_operand(parts[1]);
      operand.slots.insert(operand.slots.begin(), slot_of(parts[0]));
      return operand;
    }
    if (text.starts_with('[')) {
      const std::vector<string> terms = split(text.substr(1, text.size() - 2), "+");
      return {{slot_of(terms[0])}, terms.size() > 1 ? std::stoll(terms[1], nullptr, 0) : 0};
    }
    if (text.starts_with('{')) text = text.substr(1, text.size() - 2);
    for (const string& name : split(text.substr(operand.negated ? 1 : 0), ",|")) operand.slots.push_back(slot_of(name));
    return operand;
  }

  int slot_of(const string& name) {
    for (const Scope& scope : scopes_ | std::views::reverse) {
      if (const auto found = scope.registers.find(name); found != scope.registers.end()) return found->second;
    }
    if (const auto found = symbols_.find(name); found != symbols_.end()) return found->second;
    if (name == "WARP_SZ") return slot_of("32");
    if (name.starts_with("0f") || name.starts_with("0d")) {
      return symbols_[name] = preset(Preset::Kind::kConstant, std::stoull(name.substr(2), nullptr, 16));
    }
    if (std::isdigit(name[0]) != 0 || name[0] == '-') {
      return symbols_[name] = preset(Preset::Kind::kConstant, std::stoull(name, nullptr, 0));
    }
    if (name == "_" || (name[0] == '%' && std::isdigit(name.back()) != 0 && !name.starts_with("%envreg")))
      return symbols_[name] = program_.slots++;
    if (name[0] == '%') return symbols_[name] = preset(Preset::Kind::kSpecial, 0, name);
    const size_t first_use = std::min(module_.find(" " + name + "["), module_.find(" " + name + ";"));
    const size_t line = module_.rfind('\n', first_use) + 1;
    return place(trim(string_view(module_).substr(line, module_.find(';', line) - line)));
  }

  int preset(Preset::Kind kind, uint64_t value, string special = {}) {
    program_.presets.push_back({program_.slots, kind, value, std::move(special)});
    return program_.slots++;
  }

  const string& module_;
  Program program_;
  std::vector<Scope> scopes_;
  std::map<string, int> symbols_;
  std::map<string, std::vector<size_t>> calls_;  // By function.
  std::vector<int> dynamic_slots_;
  uint32_t shared_end_ = kFirstSharedByte;
  uint32_t dynamic_alignment_ = 16;
};

}  // namespace

Type Type::named(string_view word) {
  if (word == "pred") return {'p', 1};
  if (word == "bf16" || word == "f16") return {'h', 16};
  if (word == "bf16x2" || word == "f16x2" || word == "u16x2") return {'h', 32};
  if (word == "e2m1x2") return {'h', 8};
  if (word == "e4m3x2" || word == "e5m2x2") return {'h', 16};
  for (const int bits : {8, 16, 32, 64}) {
    if (word.size() > 1 && std::strchr("bsuf", word[0]) != nullptr && word.substr(1) == std::to_string(bits)) {
      return {word[0], bits};
    }
  }
  return {};
}

bool Instruction::has(string_view word) const { return std::ranges::find(words, word) != words.end(); }

Program load_program(const std::filesystem::path& folder, const string& name) {
  static std::map<std::filesystem::path, string> modules;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (file.path().extension() != ".ptx") continue;
    string& module = modules[file.path()];
    if (module.empty()) module = read_without_comments(file.path());
    for (size_t at = 0; (at = module.find(".entry ", at)) != string::npos;) {
      at += std::strlen(".entry ");
      const string entry = module.substr(at, module.find('(', at) - at);
      if (without_hashes(entry) == without_hashes(name)) return Parser(module, at).finish();
    }
  }
  throw Fault(folder.string() + " has no PTX of " + name);
}

}  // namespace blockscale::emulator
