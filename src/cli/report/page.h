#pragma once

#include <string>

#include "cli/report/row.h"

namespace blockscale::cli {

// One HTML page that loads nothing and runs no script.
std::string report_page(const Profile& profile);

}  // namespace blockscale::cli
