#include "cli/commands/conversion.h"

#include <fmt/ranges.h>

#include <atomic>
#include <mutex>

#include "base/text.h"
#include "cli/report/interrupt.h"
#include "cli/report/output.h"
#include "cli/report/progress.h"

namespace blockscale::cli {
namespace {

WrittenModel write_with_progress(const ConversionOptions& options, const Checkpoint& source, const NewModel& model) {
  // Ctrl-C ends the process only once the write has either cleaned up after itself or finished.
  std::atomic<bool> is_interrupted = false;
  std::mutex writing;
  const InterruptGuard guard([&] {
    is_interrupted = true;
    const std::scoped_lock wait(writing);
  });
  const std::scoped_lock lock(writing);
  Progress progress("writing");
  return write_model(source, model, {options.output, options.shard_bytes, [&](int64_t done, int64_t total) {
                                       if (is_interrupted) fail(Status::kIo, "interrupted");
                                       progress.update(done, total);
                                     }});
}

}  // namespace

void write_and_report(const ConversionOptions& options, const Checkpoint& source, const Conversion& conversion) {
  const int64_t input_bytes = total_bytes(source.shards().tensors());
  const auto [output_bytes, left_out] = write_with_progress(options, source, conversion.model);
  if (options.json) {
    Json::Object report{{"output", options.output},     {"converted", conversion.converted},
                        {"copied", conversion.copied},  {"input_bytes", input_bytes},
                        {"output_bytes", output_bytes}, {"left_out", Json::Array(left_out.begin(), left_out.end())}};
    for (auto& detail : conversion.details()) report.push_back(std::move(detail));
    print_json(report);
    return;
  }
  fmt::print("converted  {} weights to {}\n", conversion.converted, conversion.target);
  fmt::print("copied     {} other tensors\n", conversion.copied);
  fmt::print("output     {}: {}, from {}\n", printable(options.output), human_bytes(output_bytes),
             human_bytes(input_bytes));
  if (!left_out.empty()) {
    fmt::print("left out   other copies of the old weights: {}\n",
               printable(fmt::to_string(fmt::join(left_out, ", "))));
  }
}

}  // namespace blockscale::cli
