// The command line: flags in, exit status out. Each subcommand's work is in a file of its own.

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <functional>
#include <memory>
#include <new>

#include "base/error.h"
#include "cli/output.h"

namespace blockscale::cli {
namespace {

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

ExitStatus report(std::string_view sentence, bool json, ExitStatus status) {
  fmt::print(stderr, "blockscale: {}\n", printable(sentence));
  if (json) print_json(Json::Object{{"error", sentence}});
  return status;
}

ExitStatus dispatch(int argc, char** argv) {
  CLI::App app("Block-scaled (NVFP4, MXFP4, MXFP8) GEMM and mixture-of-experts layers", "blockscale");
  app.set_version_flag("--version", "blockscale " BLOCKSCALE_VERSION);
  app.require_subcommand(0, 1);
  Invocation invocation;

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    app.exit(help);
    return kDone;
  } catch (const CLI::ParseError& error) {
    const bool json = std::find(argv, argv + argc, std::string_view("--json")) != argv + argc;
    return report(fmt::format("{}; see --help", error.what()), json, kWrongUsage);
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
