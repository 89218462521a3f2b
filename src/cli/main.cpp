// The command line: flags in, exit status out. Each subcommand's work is in a file of its own.

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cctype>
#include <csignal>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <new>
#include <span>

#include "base/limits.h"
#include "base/text.h"
#include "cli/commands/bench.h"
#include "cli/commands/dequantize.h"
#include "cli/commands/device_choice.h"
#include "cli/commands/doctor.h"
#include "cli/commands/explain.h"
#include "cli/commands/inspect.h"
#include "cli/commands/models.h"
#include "cli/commands/quantize.h"
#include "cli/commands/run.h"
#include "cli/commands/tma.h"
#include "cli/commands/verify.h"
#include "cli/flags/cutlass_syntax.h"
#include "cli/flags/flag_values.h"
#include "cli/flags/usage.h"
#include "cli/report/output.h"
#include "harness/presets.h"
#include "harness/timer.h"

namespace blockscale::cli {
namespace {

constexpr std::string_view kPrefix = "blockscale: ";
constexpr const char* kCheckpointHelp = "A model folder or a cached Hub name, a .safetensors file or a .gguf file";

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
template <class Value, class Enum = Value>
CLI::Option* add_choice(CLI::App& flags, const char* flag, Value& value, const char* summary,
                        const std::vector<Enum>& choices) {
  std::map<std::string, Enum> by_name;
  for (const Enum choice : choices) by_name.emplace(name_of(choice), choice);
  const auto choose = [&value, by_name](const std::string& name) { value = by_name.at(name); };
  return flags.add_option_function<std::string>(flag, choose, summary)->check(CLI::IsMember(by_name));
}

void add_activations_flag(CLI::App& flags, InputQuant& input_quant) {
  add_choice(flags, "--activations", input_quant, "Whether to quantize each product's input; by default as-given",
             {kInputQuants.begin(), kInputQuants.end()});
}

void add_run(CLI::App& app, Invocation& invocation) {
  auto [flags, options] = add_subcommand(app, invocation, "run", "Run one layer, check it, and time it", run);
  flags.usage("blockscale run CHECKPOINT|--model NAME [OPTIONS]");
  CLI::App& source = *flags.add_option_group("Weights");
  source.add_option("CHECKPOINT", options.checkpoint, kCheckpointHelp);
  CLI::Option* const model =
      source.add_option("--model", options.model, "Seeded weights of a shape that `blockscale models` lists")
          ->check(CLI::IsMember(preset_names()).description(""))
          ->type_name("NAME");
  source.require_option(1);
  flags.add_option("--layer", options.layer, "The model's own layer number; by default its first MoE layer")
      ->excludes(model);
  std::vector<ActivationFunction> functions;
  for (const ActivationInfo& info : kActivationFunctions) functions.push_back(info.function);
  add_choice(flags, "--hidden-act", options.hidden_act, "The activation function, if no config names it", functions)
      ->excludes(model);
  flags.add_option("--input", options.input,
                   "A safetensors file: hidden_states, and perhaps topk_ids and topk_weights, or input_ids");
  flags.add_option("--output", options.output, "The safetensors file to write, with the tensor 'output'");
  flags
      .add_option("--tokens", options.tokens,
                  "How many to take from --input, or else to make up; by default all, or 16")
      ->check(CLI::Range(int64_t{0}, kMaxTokens));
  add_activations_flag(flags, options.input_quant);
  add_device_flag(flags, options.device);
}

CLI::Option* add_list(CLI::App& flags, const char* names, std::vector<std::string>& words, const char* type,
                      const std::string& summary) {
  return flags.add_option(names, words, summary)->delimiter(',')->type_name(type);
}

CLI::Option* add_arch_flag(CLI::App& flags, std::string& arch, const char* summary) {
  return flags.add_option("--arch", arch, fmt::format("{}: 120, 12.0, sm_120a or native", summary))->type_name("ARCH");
}

void add_problem_flags(CLI::App& app, ProblemFlags& problem) {
  CLI::App& flags =
      *app.add_option_group("Problem", "Lists are between commas. SIZES are N, FIRST:LAST:STEP or FIRST:LAST:xFACTOR");
  std::vector<std::string_view> operations;
  for (const Operation operation : kOperations) operations.push_back(name_of(operation));
  add_list(flags, "--operation", problem.operations, "NAMES", fmt::format("{}", fmt::join(operations, ", ")));
  add_list(flags, "--format", problem.formats, "NAMES", "nvfp4, mxfp4, mxfp8 or mxfp8_e5m2");
  add_list(flags, "--m,--tokens", problem.m, "SIZES", "Rows of each group, or tokens");
  add_list(flags, "--n", problem.n, "SIZES", "Columns of the output, or a layer's intermediate width");
  add_list(flags, "--k", problem.k, "SIZES", "Columns of the input, or a layer's hidden width");
  add_list(flags, "--groups,--num_groups,--num-groups,--batch_count,--batch-count", problem.groups, "SIZES",
           "Products, or experts");
  add_list(flags, "--model", problem.models, "NAMES", "Shapes that `blockscale models` lists");
  add_list(flags, "--top-k", problem.top_k, "SIZES", "Experts for each token");
  add_list(flags, "--routing", problem.routing, "NAMES", "How tokens spread over the experts: uniform, zipf or hot");
  add_list(flags, "--pass", problem.passes, "NAMES", "Of rmsnorm: train, eval or backward");
  add_choice<std::optional<DType>, DType>(flags, "--dtype", problem.dtype,
                                          "The type of all that is not block-scaled; by default bf16",
                                          {DType::kBf16, DType::kF16, DType::kF32});
  add_activations_flag(flags, problem.input_quant);
  flags.add_option("--A", problem.a, "fe2m1, fe4m3, fe5m2, bf16, f16 or f32")->type_name("TYPE[:row]");
  flags.add_option("--B", problem.b, "fe2m1, fe4m3 or fe5m2")->type_name("TYPE[:column]");
  flags.add_option("--C", problem.c, "bf16, f16, f32 or void")->type_name("TYPE[:row]");
  flags.add_option("--D", problem.d, "bf16, f16 or f32")->type_name("TYPE[:row]");
  flags.add_option("--runtime_input_datatype_a,--runtime-input-datatype-a", problem.runtime_a)->group("");
  flags.add_option("--runtime_input_datatype_b,--runtime-input-datatype-b", problem.runtime_b)->group("");
  add_list(flags, "--alpha", problem.alpha, "NUMBERS", "D = alpha A B + beta C");
  add_list(flags, "--beta", problem.beta, "NUMBERS", "By default 0");
  // As a list, CLI11 would take the brackets for its own.
  const auto list_sizes = [&problem](const std::string& text) {
    for (const std::string_view word : split(text, ',')) problem.problem_sizes.emplace_back(word);
  };
  flags.add_option_function<std::string>("--problem-sizes", list_sizes, "Each group's own sizes")
      ->type_name("[MxNxK]...");
  flags.add_option("--problem-sizes-file", problem.problem_sizes_file, "The same, with one MxNxK on each line")
      ->type_name("FILE");
}

// Scripts written for cutlass_profiler should run. These tune or select its kernels, or its own ways of checking.
void add_ignored_flags(CLI::App& flags, std::vector<std::string>& given) {
  for (const std::string_view name : ignored_cutlass_flags()) {
    const std::string flag = fmt::format("--{}", name);
    flags
        .add_option_function<std::string>(without_colons(flag),
                                          [&given, flag](const std::string&) { given.push_back(flag); })
        ->expected(0, 1)
        ->group("");
  }
  // What these ask for always holds.
  flags.add_flag("--error-on-no-match,--error-if-nothing-is-profiled,--verification-required")->group("");
}

void add_bench(CLI::App& app, Invocation& invocation, const std::string& command) {
  auto [flags, options] =
      add_subcommand(app, invocation, "bench", "Time kernels beside their floor, and check them", bench);
  options.command = command;
  add_problem_flags(flags, options.problem);
  add_device_flag(flags, options.device);
  const auto choose_gpu = [&device = options.device](const std::vector<int>& ordinals) {
    if (ordinals.size() > 1)
      throw CLI::ValidationError("--devices", "a sweep runs on one GPU; start one for each, with --append");
    device = fmt::format("cuda:{}", ordinals.at(0));
  };
  flags.add_option_function<std::vector<int>>("--devices", choose_gpu, "The same as --device cuda:I")
      ->delimiter(',')
      ->check(CLI::NonNegativeNumber)
      ->excludes("--device");
  add_list(flags, "--kernels", options.kernels.globs, "GLOBS",
           "Run every kernel that matches, not only the selected one");
  flags.add_option("--kernels-file", options.kernels.file, "The same, with one on each line")->type_name("FILE");
  add_list(flags, "--ignore-kernels", options.kernels.ignored, "GLOBS", "Leave these out");
  add_list(flags, "--providers", options.providers, "NAMES",
           "blockscale, cublas; by default both, if cuBLAS is installed");
  add_choice(flags, "--mode", options.mode, "By default profile; trace only checks, and the others run nothing",
             {Mode::kProfile, Mode::kTrace, Mode::kDryRun, Mode::kEnumerate});
  const CLI::Range calls(int64_t{0}, kMaxTimedCalls);
  flags.add_flag("--profiling-enabled", options.profiling_enabled, "=false is --mode=trace");
  flags.add_option("--warmup-iterations", options.warmup_iterations, "Calls before the timed ones")->check(calls);
  flags.add_option("--profiling-iterations", options.profiling_iterations, "Timed calls; by default a short burst")
      ->check(calls);
  flags.add_option("--profiling-duration", options.profiling_duration_ms, "The length of that burst, in ms")
      ->check(CLI::Range(0.0, 1e6));
  flags.add_option("--min-iterations", options.min_iterations, "The fewest calls in it")->check(calls);
  flags.add_option("--output", options.output, "Write NAME.OPERATION.csv, or JSON if NAME ends in .json")
      ->type_name("NAME");
  flags.add_flag("--append", options.append, "Add to the CSV files");
  add_list(flags, "--tags", options.tags, "COLUMN:TEXT", "Further columns");
  flags.add_option("--report", options.report, "Write one HTML page with charts")->type_name("FILE");
  flags.add_flag("--verbose", options.verbose, "=false prints no table");
  add_ignored_flags(flags, options.ignored_flags);
}

void add_explain(CLI::App& app, Invocation& invocation) {
  auto [flags, options] =
      add_subcommand(app, invocation, "explain", "Say which kernel would run, and why the others would not", explain);
  add_problem_flags(flags, options.problem);
  flags.get_option("--operation")->required();
  add_device_flag(flags, options.device);
  add_arch_flag(flags, options.arch, "In place of a device that is present")->excludes("--device");
}

void add_doctor(CLI::App& app, Invocation& invocation) {
  auto [flags, options] =
      add_subcommand(app, invocation, "doctor", "Describe this build and machine, and test them", doctor);
  add_arch_flag(flags, options.arch, "Also say what would run there");
  CLI::Option* const prove =
      flags
          .add_option("--prove", options.prove,
                      "Only test and time this GPU's kernels, if that is not yet done: cuda or cuda:I")
          ->excludes("--arch");
  flags.add_option("--kernel", options.kernels, "With --prove, test this kernel, whatever its result was")
      ->needs(prove);
  flags
      .add_option("--time-limit", options.time_limit_seconds,
                  "Seconds for each kernel that has never run on hardware; timing them all gets twice that")
      ->check(CLI::Range(0.1, 86400.0))
      ->capture_default_str();
  flags.add_flag("--as-child", options.as_child)->needs(prove)->group("");
}

// The same as add_choice, for an enum with a table of names.
template <class Enum>
CLI::Option* add_named(CLI::App& flags, const char* flag, Enum& value, const char* summary,
                       std::span<const std::string_view> names) {
  std::vector<Enum> choices;
  for (size_t index = 0; index < names.size(); ++index) {
    if (!names[index].empty()) choices.push_back(static_cast<Enum>(index));
  }
  return add_choice(flags, flag, value, summary, choices);
}

void add_tma(CLI::App& app, Invocation& invocation) {
  auto [flags, options] =
      add_subcommand(app, invocation, "tma", "Plan one operand's TMA copies in a cluster", plan_tma);
  tma::Request& request = options.request;
  add_arch_flag(flags, options.arch, "By default the first GPU's");
  add_named(flags, "--operand", request.operand, "sfa and sfb are the tiled scales of A and B", tma::kOperandNames)
      ->required();
  add_named(flags, "--dtype", request.tensor.type, "The tensor's type", tma::kTypeNames)->required();
  add_list(flags, "--shape", options.shape, "ROWS,COLS[,BATCHES]", "For scales, that of the matrix which they scale")
      ->required();
  add_list(flags, "--tile", options.tile, "M,N,K", "The MMA tile")->required();
  add_list(flags, "--cluster", options.cluster, "M,N", "CTAs along each side");
  flags.add_option("--ctas-per-mma", request.ctas_per_mma, "1, or 2 for a pair that shares an MMA");
  add_named(flags, "--transfer", request.transfer, "The usual one stores C, and multicasts in a cluster",
            tma::kTransferNames);
  add_named(flags, "--swizzle", request.swizzle, "By default the widest that fits", tma::kSwizzleNames);
  add_named(flags, "--internal-type", request.internal_type, "The type that the map is encoded with", tma::kTypeNames);
  flags.add_flag("--column-major", request.tensor.column_major, "The columns are contiguous");
  flags.add_option("--stride-bytes", request.tensor.stride_bytes, "From one row or column to the next");
  flags.add_option("--batch-stride-bytes", request.tensor.batch_stride_bytes, "From one batch to the next");
  flags.add_option("--smem-rows", options.smem_rows, "A stage's rows, fastest first")->type_name("EXTENT:STRIDE,...");
  flags.add_option("--smem-cols", options.smem_cols, "Its columns")->type_name("EXTENT:STRIDE,...");
  flags.add_option("--l2-promotion", request.l2_promotion_bytes, "0, 64, 128 or 256 bytes");
  flags.add_flag("--fill-nan", request.fill_nan, "What is out of bounds loads as NaN, not zero");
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
  flags
      .add_option("IN", options.input,
                  "A model folder or a cached Hub name, a .safetensors file or, to dequantize, a .gguf file")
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
  add_choice(flags, "--dialect", options.dialect,
             "Whose names and rounding to use; by default one that no common loader misreads",
             std::vector(kWrittenDialects.begin(), kWrittenDialects.end()));
  add_list(flags, "--ignore", options.ignore, "GLOBS",
           "Leave the modules with these names alone, such as '*.self_attn'")
      ->allow_extra_args(false);
  flags.add_flag("--experts-only", options.experts_only, "Leave all but the routed experts alone");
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

// CLI11 wants the words in reverse.
std::vector<std::string> words_last_first(std::span<char*> arguments) {
  std::vector<std::string> words(arguments.rbegin(), arguments.rend());
  const bool is_bench = !words.empty() && words.back() == "bench";
  for (std::string& word : words) word = from_cutlass_spelling(word, is_bench);
  return words;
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
  add_bench(app, invocation, fmt::format("blockscale {}", fmt::join(argv + 1, argv + argc, " ")));
  add_explain(app, invocation);
  add_doctor(app, invocation);
  add_subcommand(app, invocation, "models", "List the layers that --model names", models);
  add_tma(app, invocation);
  for (CLI::App* flags : app.get_subcommands(nullptr)) read_integers_as_decimal(*flags);

  try {
    refuse_empty_values({argv, argv + argc});
    app.parse(words_last_first({argv + 1, argv + argc}));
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
  } catch (const UsageError& error) {
    return report(fmt::format("{}; see --help", error.what()), invocation.json, kWrongUsage);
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
