// Times the kernels of a GPU that we have not measured, in a child process, and records their rates.
//
// It stops after twice the time limit of one kernel's test. It does nothing if the record cannot be written, since
// every start would then pay for it.
#pragma once

#include "arch/device.h"
#include "cli/report/output.h"

namespace blockscale::cli {

// Only if it has not been tried with this driver and build, and the caller has not skipped the first-use test.
void time_at_first_use(const Device& device, double time_limit_seconds);

// A try that stops early keeps the earlier record, unless it got further.
void time_again(const Device& device, double time_limit_seconds);

// The child's side.
ExitStatus report_timing(const Device& device);

}  // namespace blockscale::cli
