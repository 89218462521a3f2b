// blockscale bench: a checked, timed row for each case and kernel. harness/ runs them, and report/ writes them.
#include "cli/commands/bench.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "cli/commands/device_choice.h"
#include "cli/flags/usage.h"
#include "cli/report/recorder.h"
#include "harness/cublas.h"
#include "harness/floors.h"
#include "harness/this_build.h"
#include "kernels/registry.h"

namespace blockscale::cli {
namespace {

SweepDefaults defaults_for(bool is_cpu, const KernelFilter& filter) {
  SweepDefaults defaults{.tokens = {1, 4, 16, 64},
                         .models = {"gpt-oss-120b", "gpt-oss-20b", "qwen3-30b", "dsv3-tp8"},
                         .passes = {kNormPasses.begin(), kNormPasses.end()},
                         .formats = filter.formats()};
  if (!is_cpu) defaults.tokens.insert(defaults.tokens.end(), {256, 1024, 4096, 8192});
  return defaults;
}

// cutlass_profiler needs no --operation, since its kernels' names imply one.
Operation implied_operation(const ProblemFlags& flags, const KernelFilter& filter) {
  if (!flags.models.empty()) return Operation::kMoe;
  if (!flags.problem_sizes.empty() || !flags.problem_sizes_file.empty()) return Operation::kGroupedGemm;
  return filter.formats().empty() ? Operation::kGemm : Operation::kBlockScaledGemm;
}

std::vector<Tag> read_tags(const std::vector<std::string>& words) {
  std::vector<Tag> tags;
  for (const std::string& word : words) {
    const size_t colon = word.find(':');
    if (colon == 0 || colon == std::string::npos) misuse("--tags: '{}' is not COLUMN:TEXT", word);
    const std::string name = word.substr(0, colon);
    if (std::ranges::count(tags, name, &Tag::first) > 0) misuse("--tags: '{}' is given twice", name);
    tags.emplace_back(name, word.substr(colon + 1));
  }
  return tags;
}

struct Providers {
  bool ours = true;
  bool cublas = true;
  bool named = false;
};

// A script for cutlass_profiler asks for that library's own kernels as "cutlass".
Providers read_providers(const std::vector<std::string>& words) {
  if (words.empty()) return {};
  Providers providers{false, false, true};
  for (std::string word : words) {
    for (char& letter : word) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
    if (word != "blockscale" && word != "cutlass" && word != "cublas")
      misuse("--providers: {} is not blockscale or cublas", word);
    (word == "cublas" ? providers.cublas : providers.ours) = true;
  }
  return providers;
}

std::optional<Repeats> repeats_of(const BenchOptions& options) {
  if (options.mode != Mode::kProfile || !options.profiling_enabled) return std::nullopt;
  Repeats repeats{.warmups = options.warmup_iterations, .least_calls = std::max<int64_t>(options.min_iterations, 1)};
  if (options.profiling_iterations > 0) repeats.calls = options.profiling_iterations;
  if (options.profiling_duration_ms) repeats.burst_us = 1e3 * *options.profiling_duration_ms;
  return repeats;
}

ExitStatus enumerate(const BenchOptions& options, const KernelFilter& filter, const std::vector<Case>& cases) {
  const std::vector<const Kernel*> kernels = filter.enumerate(cases);
  if (kernels.empty())
    fail(Status::kInvalidArgument, "the filter matches no kernel of {} in this build",
         fmt::join(options.problem.operations, " or "));
  Json::Array entries;
  for (const Kernel* kernel : kernels) {
    Json::Array formats;
    Json::Array dtypes;
    kernel->needs.formats.for_each([&](Format format) { formats.emplace_back(name_of(format)); });
    kernel->needs.input_quant.for_each([&](InputQuant input_quant) {
      if (input_quant != InputQuant::kAsGiven) return void(dtypes.emplace_back(name_of(input_quant)));
      kernel->needs.dtypes.for_each([&](DType dtype) { dtypes.emplace_back(name_of(dtype)); });
    });
    dtypes.erase(std::unique(dtypes.begin(), dtypes.end()), dtypes.end());
    entries.emplace_back(Json::Object{{"name", kernel->name},
                                      {"formats", formats},
                                      {"activations", dtypes},
                                      {"smem_bytes", kernel->needs.smem_bytes}});
    if (!options.json) fmt::print("{}\n", printable(kernel->name));
  }
  if (options.json) print_json(Json::Object{{"kernels", entries}});
  return kDone;
}

class Sweep {
 public:
  // Everything that can be refused is refused here, before any work.
  Sweep(const BenchOptions& options, const KernelFilter& filter, const Device& device)
      : options_(options),
        cases_(cases_of(options.problem, defaults_for(device.is_cpu(), filter))),
        timer_(make_timer(device, cases_.front().problem.dtype, options.problem.input_quant)),
        settings_{device, *timer_, repeats_of(options)},
        providers_(read_providers(options.providers)) {
    if (providers_.ours) plan_kernels(filter);
    if (providers_.cublas) plan_cublas();
    std::ranges::stable_sort(rows_, {}, &Row::case_number);
  }

  ExitStatus run() {
    const Destinations destinations{options_.output, options_.report, options_.append, options_.verbose, options_.json};
    Recorder recorder(destinations,
                      {.command = options_.command,
                       .tags = read_tags(options_.tags),
                       .device = settings_.device,
                       .cublas_version = cublas_ ? std::optional(cublas_->version()) : std::nullopt,
                       .planned_rows = std::ssize(rows_)},
                      cases_);
    std::optional<std::string> error;
    try {
      run_rows(recorder);
    } catch (const std::bad_alloc&) {
      error = "out of memory";
    } catch (const std::exception& thrown) {
      error = thrown.what();
    }
    const Profile& profile = recorder.finish(error);
    if (!profile.error && profile.mismatches() == 0) return kDone;
    recorder.warn(profile.error.value_or(
        fmt::format("{} of {} rows do not match the reference", profile.mismatches(), profile.rows.size())));
    return kFailed;
  }

 private:
  Row& plan_row(const Case& point) { return rows_.emplace_back(Row{&point, &point - cases_.data() + 1}); }

  void plan_kernels(const KernelFilter& filter) {
    // A filter may be meant for only some of the cases, such as one format's.
    for (const Case& point : cases_) {
      const Kernel* const selected = select(point.problem, settings_.device).selected;
      for (const Kernel* kernel : filter.kernels_for(point.problem, settings_.device)) {
        Row& row = plan_row(point);
        row.kernel = kernel;
        row.selected = kernel == selected;
        if (point.a_format && point.groups > 1) continue;  // Selection sees only the first product.
        row.estimate_us = quotable_us(estimate_of(*kernel, point.problem, settings_.device), settings_.device);
      }
    }
    if (rows_.empty()) filter.refuse(cases_.front(), settings_.device);
  }

  void plan_cublas() {
    std::vector<const Case*> gemms;
    for (const Case& point : cases_) {
      const bool has_row = std::ranges::binary_search(rows_, &point, {}, &Row::point);
      if (is_gemm(point.operation) && (has_row || !providers_.ours)) gemms.push_back(&point);
    }
    if (settings_.device.is_cpu() || gemms.empty()) {
      if (providers_.ours) return;
      fail(Status::kUnsupported, "--providers=cublas leaves nothing to run: it has only GEMMs, on a GPU");
    }
    try {
      cublas_.emplace(settings_.device);
    } catch (const Error& error) {
      if (providers_.named) throw;
      fmt::print(stderr, "blockscale: cuBLAS is not timed: {}\n", error.what());
      return;
    }
    for (const Case* point : gemms) plan_row(*point);
  }

  void run_rows(Recorder& recorder) {
    if (settings_.repeats) {
      floors_.emplace(settings_);
      const MmaProbe* const of_bf16 = probe_for({.m = 1, .n = 1, .k = 32}, settings_.device);
      recorder.set_ceilings(timer_->flops_per_us(of_bf16) / 1e6, floors_->bytes_per_us() / 1e3);
    }
    for (Row row : rows_) {
      if (options_.mode != Mode::kDryRun) measure(row, recorder);
      recorder.add(row);
    }
  }

  void measure(Row& row, Recorder& recorder) {
    if (std::exchange(current_, row.point) != row.point && !(workload_ && workload_->reuse_for(*row.point))) {
      workload_.reset();
      workload_ = make_workload(*row.point, settings_);
    }
    row.cost = workload_->cost();
    row.experts_in_use = workload_->experts_in_use();
    if (floors_) row.floor = floors_->of(row.cost, probe_for(row.point->problem, settings_.device));
    try {
      row.outcome = row.kernel != nullptr ? workload_->measure(*row.kernel) : workload_->measure_cublas(*cublas_);
      row.disposition = row.outcome.matches() ? Disposition::kPassed : Disposition::kIncorrect;
    } catch (const Error& error) {
      // Our own kernels have said yes, so for them it is a fault.
      if (row.kernel != nullptr || error.status() != Status::kUnsupported) throw;
      recorder.warn(error.what());
      row.disposition = Disposition::kNotSupported;
    }
  }

  const BenchOptions& options_;
  std::vector<Case> cases_;
  std::unique_ptr<Timer> timer_;  // It keeps its device current.
  RunSettings settings_;
  Providers providers_;
  std::vector<Row> rows_;  // As planned.
  std::optional<Cublas> cublas_;
  std::optional<Floors> floors_;
  const Case* current_ = nullptr;
  std::unique_ptr<Workload> workload_;
};

}  // namespace

ExitStatus bench(const BenchOptions& given) {
  const KernelFilter filter(given.kernels);
  BenchOptions options = given;
  if (options.problem.operations.empty())
    options.problem.operations.emplace_back(name_of(implied_operation(given.problem, filter)));
  if (options.append && (options.output.empty() || options.output.ends_with(".json")))
    misuse("--append needs an --output that is CSV");
  if (!options.report.empty() && options.report == options.output) misuse("--output and --report are the same file");
  // Which device runs them is not known yet, and changes only the default numbers of tokens.
  const std::vector<Case> cases = cases_of(options.problem, defaults_for(true, filter));
  if (!options.ignored_flags.empty()) {
    fmt::print(stderr, "blockscale: ignoring what has no meaning here: {}\n", fmt::join(options.ignored_flags, ", "));
  }
  if (options.mode == Mode::kEnumerate) return enumerate(options, filter, cases);
  return Sweep(options, filter, choose_device(options.device, cases.front().problem)).run();
}

}  // namespace blockscale::cli
