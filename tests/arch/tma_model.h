// Two accounts of what a plan moves, which share no arithmetic with the planner or with each other. One follows the
// request's tensor and layout, element by element. The other obeys the map's fields and the copies, as hardware would.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "arch/tma/plan.h"

namespace blockscale::test {

using Bytes = std::vector<uint8_t>;

// In every byte that nothing should write.
inline constexpr uint8_t kUntouched = 0xA5;

struct TmaCase {
  std::string name;
  tma::Request request;
};

inline std::ostream& operator<<(std::ostream& out, const TmaCase& tma_case) { return out << tma_case.name; }

// Loads, multicasts and stores that sm_90 can run, with tiles that hang over the tensors' edges.
std::vector<TmaCase> hopper_cases();

// One CTA's turn at one stage.
struct TmaJob {
  int rank;
  int64_t tile_row;
  int64_t tile_col;
  int64_t batch;
};

// Whole clusters, one after another, that cover the tensor.
std::vector<TmaJob> jobs_of(const tma::Plan& plan);

Bytes random_tensor(const tma::Request& request);

// By the request: what a job's stage holds.
Bytes expected_stage(const tma::Plan& plan, const Bytes& tensor, const TmaJob& job);

// By the request: `tensor` with kUntouched between its rows and batches.
Bytes without_gaps(const tma::Request& request, const Bytes& tensor);

// By the map: carries out a job's copies between the tensor and a stage. Returns the bytes that they signal.
int64_t obey_copies(const tma::Plan& plan, const TmaJob& job, Bytes& tensor, Bytes& stage);

}  // namespace blockscale::test
