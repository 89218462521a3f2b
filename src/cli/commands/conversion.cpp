#include "cli/commands/conversion.h"

#include "base/text.h"
#include "cli/report/output.h"
#include "cli/report/progress.h"

namespace blockscale::cli {
namespace {

int64_t write_with_progress(const ConversionOptions& options, const Checkpoint& source, const NewModel& model) {
  Progress progress("writing");
  return write_model(source, model, {options.output, options.shard_bytes, [&](int64_t done, int64_t total) {
                                       progress.update(done, total);
                                     }});
}

}  // namespace

void write_and_report(const ConversionOptions& options, const Checkpoint& source, const Conversion& conversion) {
  const int64_t input_bytes = total_bytes(source.shards().tensors());
  const int64_t output_bytes = write_with_progress(options, source, conversion.model);
  if (options.json) {
    Json::Object report{{"output", options.output},
                        {"converted", conversion.converted},
                        {"copied", conversion.copied},
                        {"input_bytes", input_bytes},
                        {"output_bytes", output_bytes}};
    for (auto& detail : conversion.details()) report.push_back(std::move(detail));
    print_json(report);
    return;
  }
  fmt::print("converted  {} weights to {}\n", conversion.converted, conversion.target);
  fmt::print("copied     {} other tensors\n", conversion.copied);
  fmt::print("output     {}: {}, from {}\n", printable(options.output), human_bytes(output_bytes),
             human_bytes(input_bytes));
}

}  // namespace blockscale::cli
