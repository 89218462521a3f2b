// Charts as inline SVG. Colours and fonts come from the page's style sheet, by class.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace blockscale::cli {

// Text that stays text, in an element or a quoted attribute.
std::string escaped(std::string_view text);

struct Point {
  double x = 0;
  double y = 0;
  std::string tip;  // A point that has one gets a marker.
};

struct Series {
  std::string style;  // CSS classes.
  bool joined = true;
  std::vector<Point> points;
};

struct Axes {
  std::string x_title;
  std::string y_title;
  bool x_is_size = false;  // Its ticks are powers of two.
  double width = 0;
  double height = 0;
};

// Both axes are logarithmic, so every value must be positive.
std::string log_plot(const Axes& axes, std::span<const Series> series);

struct Bar {
  std::string style;
  std::string name;
  double value = 0;
  std::string figure;  // The value, as it is to be shown.
};

std::string bar_chart(double width, std::span<const Bar> bars);

}  // namespace blockscale::cli
