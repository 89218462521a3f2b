#include "cli/report/progress.h"

#include <unistd.h>

#include <algorithm>
#include <indicators/progress_bar.hpp>
#include <iostream>
#include <string>

namespace blockscale::cli {

Progress::Progress(std::string_view label) {
  if (isatty(STDERR_FILENO) == 0) return;
  namespace option = indicators::option;
  bar_ = std::make_unique<indicators::ProgressBar>(option::PrefixText{std::string(label) + " "}, option::BarWidth{30},
                                                   option::ShowPercentage{true}, option::ShowElapsedTime{true},
                                                   option::ShowRemainingTime{true}, option::Stream{std::cerr});
}

Progress::~Progress() { erase(); }

void Progress::erase() {
  if (shown_percent_ >= 0) std::cerr << "\r\033[K";
  shown_percent_ = -1;
}

void Progress::update(int64_t done, int64_t total) {
  // At 100 the bar would start a new line, and could not be erased.
  const int64_t percent = std::min<int64_t>(99, 100 * done / std::max<int64_t>(total, 1));
  if (!bar_ || percent == shown_percent_) return;
  shown_percent_ = percent;
  bar_->set_progress(percent);
}

}  // namespace blockscale::cli
