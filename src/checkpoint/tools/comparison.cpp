#include "checkpoint/tools/comparison.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/parallel.h"

namespace blockscale {
namespace {

// Rounding to FP4 costs about 0.1, and unrelated values of the same size 1.4.
constexpr double kLargestRoundingError = 0.5;

struct Pair {
  Projection ours;
  Projection theirs;
  std::optional<int64_t> layer;
};

SquaredError difference(const Pair& pair) {
  const int64_t rows = pair.ours.rows.count;
  const int64_t cols = pair.ours.weight.cols;
  if (cols == 0) return {};
  const int64_t step = rows_per_chunk(cols * dtype_bytes(DType::kF32));
  std::vector<uint8_t> ours;
  std::vector<uint8_t> theirs;
  SquaredError total;
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    const auto read = [&](const Projection& side, std::vector<uint8_t>& values) {
      const RowRange range{side.rows.first + first * side.rows.step, side.rows.step, count};
      side.weight.decode(side.index, range, DType::kF32, values);
    };
    read(pair.ours, ours);
    read(pair.theirs, theirs);
    std::vector<SquaredError> by_row(count);
    parallel_for(count, [&](int64_t row, int /*thread*/) {
      SquaredError sums;
      for (int64_t i = row * cols; i < (row + 1) * cols; ++i) {
        const double want = load_float(theirs.data(), DType::kF32, i);
        const double miss = load_float(ours.data(), DType::kF32, i) - want;
        sums += {miss * miss, want * want};
      }
      by_row[row] = sums;
    });
    for (const SquaredError& sums : by_row) total += sums;
  }
  if (!std::isfinite(total.signal)) fail_tensor(*pair.theirs.weight.elements, "holds a NaN or an infinity");
  return total;
}

class Pairing {
 public:
  Pairing(const Checkpoint& checkpoint, const Checkpoint& original) : checkpoint_(checkpoint), original_(original) {}

  // What cannot be paired as a layer is left to add_weight.
  void add_layer(const LayerName& name) {
    const auto twins = std::ranges::equal_range(original_.layers(), name.number, {}, &LayerName::number);
    if (twins.empty()) return;
    const LayerTensors ours = checkpoint_.layer_tensors(name);
    const LayerTensors theirs = original_.layer_tensors(twins.front());
    const auto sizes = [](const MoeShape& shape) { return Shape{shape.experts, shape.hidden, shape.intermediate}; };
    if (sizes(ours.shape) != sizes(theirs.shape)) return;
    const bool pairs_shared = ours.shape.shared_intermediate == theirs.shape.shared_intermediate;
    for (size_t expert = 0; expert < (pairs_shared ? ours.experts.size() : ours.shape.experts); ++expert) {
      if (ours.experts[expert].size() != theirs.experts[expert].size()) return;
      for (size_t part = 0; part < ours.experts[expert].size(); ++part) {
        const Projection& projection = ours.experts[expert][part];
        if (!projection.weight.format) continue;
        pairs_.push_back({projection, theirs.experts[expert][part], name.number});
        paired_.insert(projection.weight.name);
      }
    }
  }

  void add_weight(const std::string& name) {
    if (paired_.contains(name)) return;
    const Weight ours = checkpoint_.weight(name);
    if (!has_weight(original_.shards(), name)) {
      fail(Status::kUnsupported, "{} has no weight '{}' to compare with", original_.shards().path().string(), name);
    }
    Weight theirs = original_.weight(name);
    if (!theirs.format && ours.plain_is_transposed()) theirs.transpose();
    if (theirs.shape() != ours.shape()) {
      fail_tensor(*ours.elements, "holds a weight of {}, but {} holds one of {}", to_string(ours.shape()),
                  where(*theirs.elements), to_string(theirs.shape()));
    }
    const RowRange rows{0, 1, ours.rows};
    for (int64_t index = 0; index < ours.count(); ++index)
      pairs_.push_back({{ours, index, rows}, {theirs, index, rows}});
  }

  const std::vector<Pair>& pairs() const { return pairs_; }

 private:
  const Checkpoint& checkpoint_;
  const Checkpoint& original_;
  std::vector<Pair> pairs_;
  std::set<std::string> paired_;
};

template <class Row>
void put_worst_first(std::vector<Row>& rows) {
  std::ranges::stable_sort(rows, std::greater{}, [](const Row& row) { return row.error.relative(); });
}

}  // namespace

Comparison compare(const Checkpoint& checkpoint, const Checkpoint& original, const Audit& audit, Findings& findings,
                   const OnProgress& on_progress) {
  Pairing pairing(checkpoint, original);
  for (const LayerName& layer : checkpoint.layers()) findings.attempt([&] { pairing.add_layer(layer); });
  for (const std::string& name : checkpoint.quantized_weight_names()) {
    findings.attempt([&] { pairing.add_weight(name); });
  }
  const std::vector<Pair>& pairs = pairing.pairs();
  if (pairs.empty() && findings.faults.all().empty()) {
    fail(Status::kInvalidArgument, "{} has none of the weights of {}; is it the same model?",
         original.shards().path().string(), checkpoint.shards().path().string());
  }

  Comparison result;
  std::map<int64_t, SquaredError> layers;
  std::map<std::pair<std::string, std::optional<int64_t>>, SquaredError> matrices;  // Gate and up may share one.
  for (const Pair& pair : pairs) {
    on_progress(&pair - pairs.data(), std::ssize(pairs));
    const Weight& weight = pair.ours.weight;
    if (audit.damaged.contains(weight.name)) continue;
    findings.attempt([&] {
      const SquaredError error = difference(pair);
      result.total += error;
      if (pair.layer) layers[*pair.layer] += error;
      matrices[{weight.name, weight.stack.empty() ? std::nullopt : std::optional(pair.ours.index)}] += error;
    });
  }
  for (const auto& [number, error] : layers) result.layers.push_back({number, error});
  for (const auto& [key, error] : matrices) result.matrices.push_back({key.first, key.second, error});
  put_worst_first(result.layers);
  put_worst_first(result.matrices);

  for (const auto& [name, expert, error] : result.matrices) {
    if (error.relative() <= kLargestRoundingError) break;
    findings.faults.add(fmt::format("{}: '{}'{} is {:.3g} from the original in relative error, which is no rounding",
                                    checkpoint.shards().path().string(), name,
                                    expert ? fmt::format(" of expert {}", *expert) : "", error.relative()));
  }
  return result;
}

}  // namespace blockscale
