// The MoE layer, a batch of tokens at a time: sort the slots by expert, gather, gate/up with the activation, down,
// weighted sum. A slot is one token's use of one expert.
#include <cstring>

#include "kernels/cpu/pipeline.h"

namespace blockscale::cpu {
namespace {

// Of staged rows. Every batch reads the experts again, so it should give each of them dozens of tokens.
constexpr int64_t kBatchBytes = 256 << 20;
constexpr int32_t kNoRow = -1;

struct MoeWorkspace {
  int64_t batch_tokens;
  int32_t* next_row_of_expert;
  int32_t* row_of_slot;
  int32_t* token_of_row;
  int32_t* run_of_row;
  float* weight_of_row;  // What multiplies the row's input, if the routing weights go there.
  Run* runs;
  Staged outputs;  // Floats.
  Staged intermediate;
  int64_t bytes;

  // They are used up before the outputs are written over them.
  Staged inputs() const { return {outputs.data, outputs.cols, intermediate.chunk_bytes}; }
};

MoeWorkspace carve(int64_t chunk_bytes, const Problem& problem, std::byte* workspace) {
  constexpr int64_t kOutputChunkBytes = kChunk * sizeof(float);
  const int64_t slot_bytes =
      Staged{nullptr, problem.k, kOutputChunkBytes}.row_bytes() + Staged{nullptr, problem.n, chunk_bytes}.row_bytes();
  const int64_t tokens = std::min(problem.m, ceil_div(kBatchBytes, slot_bytes * problem.slots_per_token()));
  const int64_t slots = tokens * problem.slots_per_token();
  Carver carver(workspace);
  return {.batch_tokens = tokens,
          .next_row_of_expert = carver.take<int32_t>(problem.all_groups()),
          .row_of_slot = carver.take<int32_t>(slots),
          .token_of_row = carver.take<int32_t>(slots),
          .run_of_row = carver.take<int32_t>(slots),
          .weight_of_row = carver.take<float>(slots),
          .runs = carver.take<Run>(max_runs(slots, problem.all_groups())),
          .outputs = carver.take_staged(slots, problem.k, kOutputChunkBytes),
          .intermediate = carver.take_staged(slots, problem.n, chunk_bytes),
          .bytes = carver.bytes()};
}

class Batch {
 public:
  Batch(const Problem& problem, const MoeCall& call, const MoeWorkspace& workspace, int64_t first_token, int64_t tokens)
      : problem_(problem), call_(call), workspace_(workspace), first_token_(first_token), tokens_(tokens) {}

  void run(const Routines& routines) const {
    const std::span<const Run> runs = sort_by_expert();
    ThreadTeam::run([&] {
      stage(routines, {call_.input, problem_.dtype, call_.input_stride, workspace_.token_of_row}, runs,
            workspace_.inputs());
      gate_up(routines, runs);
      down(routines, runs);
      combine(routines);
    });
  }

 private:
  // Calls visit(slot, token, expert) for each slot that names an expert of the layer.
  template <class Visit>
  void for_each_slot(const Visit& visit) const {
    int64_t slot = 0;
    for (int64_t token = first_token_; token < first_token_ + tokens_; ++token) {
      for (int64_t choice = 0; choice < problem_.top_k; ++choice, ++slot) {
        const int64_t id = load_integer(call_.topk_ids, call_.ids_dtype, token * problem_.top_k + choice);
        if (id >= 0 && id < problem_.groups) visit(slot, token, id);
      }
      for (int64_t shared = problem_.groups; shared < problem_.all_groups(); ++shared) visit(slot++, token, shared);
    }
  }

  std::span<const Run> sort_by_expert() const {
    int32_t* const next_row = workspace_.next_row_of_expert;
    std::fill_n(next_row, problem_.all_groups(), 0);
    for_each_slot([&](int64_t, int64_t, int64_t expert) { ++next_row[expert]; });

    Run* runs_end = workspace_.runs;
    int32_t first_row = 0;
    for (int64_t expert = 0; expert < problem_.all_groups(); ++expert) {
      const int32_t rows = next_row[expert];
      runs_end = append_runs(runs_end, expert, first_row, rows);
      next_row[expert] = first_row;
      first_row += rows;
    }
    for (const Run* run = workspace_.runs; run != runs_end; ++run) {
      std::fill_n(workspace_.run_of_row + run->first_row, run->rows, static_cast<int32_t>(run - workspace_.runs));
    }

    std::fill_n(workspace_.row_of_slot, tokens_ * problem_.slots_per_token(), kNoRow);
    for_each_slot([&](int64_t slot, int64_t token, int64_t expert) {
      const int32_t row = next_row[expert]++;
      workspace_.row_of_slot[slot] = row;
      workspace_.token_of_row[row] = static_cast<int32_t>(token);
      const int64_t choice = slot % problem_.slots_per_token();
      workspace_.weight_of_row[row] = choice < problem_.top_k ? call_.topk_weights[token * problem_.top_k + choice] : 1;
    });
    return {workspace_.runs, runs_end};
  }

  void gate_up(const Routines& routines, std::span<const Run> runs) const {
    const GroupLayout layout{problem_.gate_up_shape()};
    const auto activate = [&](const Run& run, int64_t slab, const float* results) {
      alignas(64) std::array<float, kMaxRunRows * kSlabRows> weighted;
      if (call_.activation.weighs_input) {
        for (int64_t at = 0; at < run.rows * kSlabRows; ++at) {
          weighted[at] = results[at] * workspace_.weight_of_row[run.first_row + at / kSlabRows];
        }
        results = weighted.data();
      }
      const int64_t rows_per_col = problem_.gated ? 2 : 1;
      const int64_t col = slab * kSlabRows / rows_per_col;
      routines.activate(call_.activation, results, run.rows, col % kChunk, layout.slab_width(slab) / rows_per_col,
                        workspace_.intermediate.at(run, col / kChunk));
    };
    multiply_runs(routines, layout, call_.gate_up, runs, workspace_.inputs(), activate);
  }

  void down(const Routines& routines, std::span<const Run> runs) const {
    const auto keep = [&](const Run& run, int64_t slab, const float* results) {
      std::memcpy(workspace_.outputs.at(run, slab), results, run.rows * kSlabRows * sizeof(float));
    };
    multiply_runs(routines, GroupLayout{problem_.down_shape()}, call_.down, runs, workspace_.intermediate, keep);
  }

  float output_weight(int64_t token, int64_t choice) const {
    if (choice >= problem_.top_k) return call_.shared_weights != nullptr ? call_.shared_weights[token] : 1;
    return call_.activation.weighs_input ? 1 : call_.topk_weights[token * problem_.top_k + choice];
  }

  void combine(const Routines& routines) const {
    const Staged& outputs = workspace_.outputs;
    for_each_part(tokens_, outputs.chunks(), outputs.chunks(), [&](int64_t index, int64_t chunk) {
      const int64_t token = first_token_ + index;
      const int64_t first = token * call_.output_stride + chunk * kChunk;
      std::array<float, kChunk> sums{};
      for (int64_t col = 0; call_.adds_to_output && col < outputs.chunk_cols(chunk); ++col) {
        sums[col] = load_float(call_.output, problem_.dtype, first + col);
      }
      for (int64_t choice = 0; choice < problem_.slots_per_token(); ++choice) {
        const int32_t row = workspace_.row_of_slot[index * problem_.slots_per_token() + choice];
        if (row == kNoRow) continue;
        const float weight = output_weight(token, choice);
        const Run& run = workspace_.runs[workspace_.run_of_row[row]];
        const auto* const values = reinterpret_cast<const float*>(outputs.at(run, chunk, row - run.first_row));
        for (int64_t col = 0; col < kChunk; ++col) sums[col] += weight * values[col];
      }
      routines.store(sums.data(), outputs.chunk_cols(chunk), call_.output, problem_.dtype, first);
    });
  }

  const Problem& problem_;
  const MoeCall& call_;
  const MoeWorkspace& workspace_;
  int64_t first_token_;
  int64_t tokens_;
};

}  // namespace

int64_t moe_workspace_bytes(int64_t chunk_bytes, const Problem& problem) {
  return carve(chunk_bytes, problem, nullptr).bytes;
}

void run_moe(const Routines& routines, const Problem& problem, const MoeCall& call) {
  const MoeWorkspace workspace = carve(routines.chunk_bytes, problem, call.workspace);
  for (int64_t token = 0; token < problem.m; token += workspace.batch_tokens) {
    Batch(problem, call, workspace, token, std::min(workspace.batch_tokens, problem.m - token)).run(routines);
  }
}

}  // namespace blockscale::cpu
