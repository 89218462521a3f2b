// The command line: flags in, exit status out. Each subcommand's work is in a file of its own.

#include <CLI/CLI.hpp>
#include <cctype>
#include <csignal>
#include <cstdio>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <new>
#include <span>

#include "arch/table.h"
#include "base/error.h"
#include "base/limits.h"
#include "cli/bench.h"
#include "cli/dequantize.h"
#include "cli/device_flag.h"
#include "cli/doctor.h"
#include "cli/inspect.h"
#include "cli/models.h"
#include "cli/output.h"
#include "cli/quantize.h"
#include "cli/run.h"
#include "cli/verify.h"

namespace blockscale::cli {
namespace {

constexpr std::string_view kPrefix = "blockscale: ";
constexpr const char* kCheckpointHelp = "A Hugging Face model folder, a .safetensors file or a .gguf file";

// The subcommand that was chosen, with its options.
struct Invocation {
  std::function<ExitStatus()> run;
  bool json = false;
};

template <class Options>
struct Subcommand {
  CLI::App& flags;
  Options& options;
};

// `Options` is a plain struct with a member `bool json`. Use as:
//   auto [flags, options] = add_subcommand(app, invocation, "name", "What it does", function);
template <class Options>
Subcommand<Options> add_subcommand(CLI::App& app, Invocation& invocation, const char* name, const char* summary,
                                   ExitStatus (*function)(const Options&)) {
  CLI::App& flags = *app.add_subcommand(name, summary);
  const auto options = std::make_shared<Options>();
  flags.add_flag("--json", options->json, "Print one JSON document");
  flags.callback([&invocation, options, function] {
    invocation = {[options, function] { return function(*options); }, options->json};
  });
  return {flags, *options};
}

void add_device_flag(CLI::App& flags, std::string& device) {
  const auto check = [](const std::string& text) {
    return is_device_flag(text) ? "" : fmt::format("{} is not auto, cpu, cuda or cuda:I", text);
  };
  flags.add_option("--device", device, "auto, cpu, cuda or cuda:I")->check(check)->capture_default_str();
}

// A flag whose value is the name_of one of `choices`.
template <class Enum>
CLI::Option* add_choice(CLI::App& flags, const char* flag, Enum& value, const char* summary,
                        std::initializer_list<Enum> choices) {
  std::map<std::string, Enum> by_name;
  for (const Enum choice : choices) by_name.emplace(name_of(choice), choice);
  const auto choose = [&value, by_name](const std::string& name) { value = by_name.at(name); };
  return flags.add_option_function<std::string>(flag, choose, summary)->check(CLI::IsMember(by_name));
}

void add_activations_flag(CLI::App& flags, Activations& activations) {
  add_choice(flags, "--activations", activations, "Whether to quantize each product's input; by default as-given",
             {Activations::kAsGiven, Activations::kInt8});
}

void add_run(CLI::App& app, Invocation& invocation) {
  auto [flags, options] = add_subcommand(app, invocation, "run", "Run one layer, check it, and time it", run);
  flags.usage("blockscale run CHECKPOINT|--model NAME [OPTIONS]");
  CLI::App& source = *flags.add_option_group("Weights");
  source.add_option("CHECKPOINT", options.checkpoint, kCheckpointHelp);
  CLI::Option* const model = source.add_option("--model", options.model, "Seeded weights of this model's shape")
                                 ->check(CLI::IsMember(model_names()));
  source.require_option(1);
  flags.add_option("--layer", options.layer, "The model's own layer number; by default its first MoE layer")
      ->excludes(model);
  flags.add_option("--input", options.input,
                   "A safetensors file: hidden_states, and perhaps topk_ids and topk_weights");
  flags.add_option("--output", options.output, "The safetensors file to write, with the tensor 'output'");
  flags
      .add_option("--tokens", options.tokens,
                  "How many to take from --input, or else to make up; by default all, or 16")
      ->check(CLI::Range(int64_t{0}, kMaxTokens));
  add_activations_flag(flags, options.activations);
  add_device_flag(flags, options.device);
}

void add_bench(CLI::App& app, Invocation& invocation) {
  auto [flags, options] =
      add_subcommand(app, invocation, "bench", "Time kernels beside their floor, and check them", bench);
  flags.add_option("--operation", options.operation, "What to time")->required()->check(CLI::IsMember({"moe"}));
  flags.add_option("--model", options.models, "The models whose layers are timed, between commas")
      ->delimiter(',')
      ->check(CLI::IsMember(model_names()))
      ->capture_default_str();
  flags
      .add_option("--tokens", options.tokens, "Batch sizes, between commas; by default 1 to 8192, or to 64 on the CPU")
      ->delimiter(',')
      ->check(CLI::Range(int64_t{1}, kMaxTokens));
  flags.add_option("--kernels", options.kernels, "Time every kernel that one of these globs matches, selected or not")
      ->delimiter(',');
  flags.add_option("--routing", options.routing, "How tokens spread over the experts")
      ->check(CLI::IsMember({"uniform", "zipf", "hot"}))
      ->capture_default_str();
  flags.add_option("--dtype", options.dtype, "The activations' type")
      ->check(CLI::IsMember({"bf16", "f16", "f32"}))
      ->capture_default_str();
  add_activations_flag(flags, options.activations);
  add_device_flag(flags, options.device);
}

void add_doctor(CLI::App& app, Invocation& invocation) {
  auto [flags, options] =
      add_subcommand(app, invocation, "doctor", "Describe this build and machine, and test them", doctor);
  std::vector<std::string> known;
  for (const Arch& arch : kArchs) known.push_back(std::to_string(arch.sm));
  flags.add_option("--arch", options.arch, "Also say what would run on this architecture")->check(CLI::IsMember(known));
}

void add_inspect(CLI::App& app, Invocation& invocation) {
  auto [flags, options] =
      add_subcommand(app, invocation, "inspect", "Show a checkpoint's dialect, formats and layers", inspect);
  flags.add_option("CHECKPOINT", options.checkpoint, kCheckpointHelp)->required();
}

void add_verify(CLI::App& app, Invocation& invocation) {
  auto [flags, options] =
      add_subcommand(app, invocation, "verify", "Find a checkpoint's faults, and check every layer", verify);
  flags.add_option("CHECKPOINT", options.checkpoint, kCheckpointHelp)->required();
  flags.add_option("--against", options.against, "Rank the layers by their error against this original")
      ->type_name("ORIGINAL");
  add_device_flag(flags, options.device);
}

void add_conversion_flags(CLI::App& flags, ConversionOptions& options) {
  flags.add_option("IN", options.input, "A model folder, a .safetensors file or, to dequantize, a .gguf file")
      ->required();
  flags.add_option("OUT", options.output, "A .safetensors file, or a folder that is new or empty")->required();
  flags.add_option("--max-shard-size", options.shard_bytes, "Start a new file in the folder past this; by default 5GB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
}

void add_quantize(CLI::App& app, Invocation& invocation) {
  auto [flags, options] =
      add_subcommand(app, invocation, "quantize", "Make a model's linear layers block-scaled", quantize);
  add_conversion_flags(flags, options);
  add_choice(flags, "--format", options.format, "What the weights become",
             {Format::kNvfp4, Format::kMxfp4, Format::kMxfp8E4m3})
      ->required();
  add_choice(flags, "--dialect", options.dialect, "Whose names and rounding to use; by default modelopt",
             {Dialect::kModelOpt, Dialect::kCompressedTensors});
  flags.add_flag("--search-scales", options.search_scales, "Give each block the nearby scale with the least error");
}

void add_dequantize(CLI::App& app, Invocation& invocation) {
  auto [flags, options] =
      add_subcommand(app, invocation, "dequantize", "Turn block-scaled weights back into plain floats", dequantize);
  add_conversion_flags(flags, options);
  add_choice(flags, "--dtype", options.dtype, "What the weights become; by default bf16", {DType::kBf16, DType::kF32});
}

// CLI11 reads "010" as octal, but a padded layer number means ten.
void read_integers_as_decimal(CLI::App& flags) {
  for (CLI::Option* option : flags.get_options()) {
    if (!option->get_type_name().starts_with("INT")) continue;
    option->transform([](std::string text) {
      while (text.size() > 1 && text[0] == '0' && std::isdigit(static_cast<uint8_t>(text[1])) != 0) text.erase(0, 1);
      return text;
    });
  }
}

// These come from unset shell variables. CLI11 would take the word after "--output=" as the file to write.
void refuse_empty_values(std::span<char*> words) {
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string_view word = words[i];
    if (word.empty()) throw CLI::ValidationError(fmt::format("the argument after {} is empty", words[i - 1]));
    if (word.starts_with("--") && word.find('=') == word.size() - 1) {
      throw CLI::ValidationError(fmt::format("{} has no value", word));
    }
  }
}

ExitStatus report(std::string_view sentence, bool json, ExitStatus status) {
  fmt::print(stderr, "{}{}\n", kPrefix, printable(sentence));
  if (json) print_json(Json::Object{{"error", sentence}});
  return status;
}

ExitStatus dispatch(int argc, char** argv) {
  CLI::App app("Block-scaled (NVFP4, MXFP4, MXFP8) GEMM and mixture-of-experts layers", "blockscale");
  app.set_version_flag("--version", "blockscale " BLOCKSCALE_VERSION);
  app.require_subcommand(0, 1);
  Invocation invocation;
  add_run(app, invocation);
  add_inspect(app, invocation);
  add_verify(app, invocation);
  add_quantize(app, invocation);
  add_dequantize(app, invocation);
  add_bench(app, invocation);
  add_doctor(app, invocation);
  for (CLI::App* flags : app.get_subcommands(nullptr)) read_integers_as_decimal(*flags);

  try {
    refuse_empty_values({argv, argv + argc});
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    app.exit(help);
    return kDone;
  } catch (const CLI::ParseError& error) {
    const bool json = std::find(argv, argv + argc, std::string_view("--json")) != argv + argc;
    std::string_view sentence = error.what();
    if (sentence.starts_with(kPrefix)) sentence.remove_prefix(kPrefix.size());
    return report(fmt::format("{}; see --help", sentence), json, kWrongUsage);
  }
  if (!invocation.run) {
    fmt::print(stderr, "{}", app.help());
    return kWrongUsage;
  }

  try {
    const ExitStatus status = invocation.run();
    if (std::fflush(stdout) != 0) return report("cannot write to standard output", false, kFailed);
    return status;
  } catch (const std::bad_alloc&) {
    return report("out of memory", invocation.json, kFailed);
  } catch (const std::exception& error) {
    return report(error.what(), invocation.json, kFailed);
  }
}

}  // namespace
}  // namespace blockscale::cli

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only if standard error cannot be written.
  // Past a file size limit, a write should fail as it does on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  return blockscale::cli::dispatch(argc, argv);
}
