#include "cli/report/plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "cli/report/output.h"

namespace blockscale::cli {
namespace {

constexpr double kLeft = 66;
constexpr double kRight = 14;
constexpr double kTop = 8;
constexpr double kBottom = 42;

// Maps the values of one coordinate, with a little room around them, to pixels.
class Scale {
 public:
  Scale(std::span<const Series> series, double Point::* coordinate, double first_pixel, double last_pixel)
      : first_pixel_(first_pixel), last_pixel_(last_pixel) {
    for (const Series& one : series) {
      for (const Point& point : one.points) {
        low_ = std::min(low_, std::log2(point.*coordinate));
        high_ = std::max(high_, std::log2(point.*coordinate));
      }
    }
    constexpr double kLeastOctaves = 2.2;  // Holds two ticks of either kind.
    const double room = std::max((high_ - low_) * 0.05, (kLeastOctaves - (high_ - low_)) / 2);
    low_ -= room;
    high_ += room;
  }

  double operator()(double value) const {
    return first_pixel_ + (last_pixel_ - first_pixel_) * (std::log2(value) - low_) / (high_ - low_);
  }

  std::vector<double> binary_ticks() const {
    constexpr double kLeastGap = 52;
    const double step = std::ceil(kLeastGap / octave_pixels());
    std::vector<double> ticks;
    for (auto index = static_cast<int>(std::ceil(std::max(low_, 0.0) / step)); index * step <= high_; ++index) {
      ticks.push_back(std::exp2(index * step));
    }
    return ticks;
  }

  std::vector<double> decimal_ticks(double least_gap) const {
    std::vector<double> ticks;
    const double decade = std::log2(10.0);
    for (auto power = static_cast<int>(std::floor(low_ / decade)); power * decade <= high_; ++power) {
      for (const double digit : {1, 2, 5}) {
        const double tick = digit * std::pow(10.0, power);
        const bool fits = digit == 1 || octave_pixels() >= least_gap;
        if (fits && std::log2(tick) >= low_ && std::log2(tick) <= high_) ticks.push_back(tick);
      }
    }
    return ticks;
  }

 private:
  double octave_pixels() const { return std::abs(last_pixel_ - first_pixel_) / (high_ - low_); }

  double first_pixel_;
  double last_pixel_;
  double low_ = std::numeric_limits<double>::infinity();
  double high_ = -std::numeric_limits<double>::infinity();
};

std::string tick_text(double value, bool exact) {
  if (exact) return fmt::format("{:.0f}", value);
  if (value >= 1e6) return fmt::format("{:g}M", value / 1e6);
  return value >= 1e4 ? fmt::format("{:g}k", value / 1e3) : fmt::format("{:g}", value);
}

std::string frame(const Axes& axes, const Scale& x, const Scale& y) {
  const double right = axes.width - kRight;
  const double bottom = axes.height - kBottom;
  std::string svg;
  for (const double tick : axes.x_is_size ? x.binary_ticks() : x.decimal_ticks(40)) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{3}" text-anchor="middle">{4}</text>)",
        x(tick), kTop, bottom, bottom + 16, tick_text(tick, axes.x_is_size));
  }
  for (const double tick : y.decimal_ticks(20)) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{4:.1f}" text-anchor="end">{5}</text>)", kLeft,
        y(tick), right, kLeft - 6, y(tick) + 4, tick_text(tick, false));
  }
  svg += fmt::format(R"(<path class="axis" d="M{} {}V{}H{}"/>)", kLeft, kTop, bottom, right);
  svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)", (kLeft + right) / 2, axes.height - 6,
                     escaped(axes.x_title));
  return svg + fmt::format(R"svg(<text transform="translate(13 {}) rotate(-90)" text-anchor="middle">{}</text>)svg",
                           (kTop + bottom) / 2, escaped(axes.y_title));
}

std::string open_svg(double width, double height, std::string_view label) {
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">)", width, height, escaped(label));
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string html;
  for (const char letter : printable(text)) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    html += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return html;
}

std::string log_plot(const Axes& axes, std::span<const Series> series) {
  const Scale x(series, &Point::x, kLeft, axes.width - kRight);
  const Scale y(series, &Point::y, axes.height - kBottom, kTop);
  std::string svg = open_svg(axes.width, axes.height, axes.y_title + " over " + axes.x_title) + frame(axes, x, y);
  for (const Series& one : series) {
    std::vector<Point> points = one.points;
    std::ranges::stable_sort(points, {}, &Point::x);
    std::string line;
    std::string markers;
    for (const Point& point : points) {
      line += fmt::format("{:.1f},{:.1f} ", x(point.x), y(point.y));
      if (point.tip.empty()) continue;
      markers += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="4"><title>{}</title></circle>)", x(point.x),
                             y(point.y), escaped(point.tip));
    }
    svg += fmt::format(R"(<g class="{}">{}{}</g>)", one.style,
                       one.joined ? fmt::format(R"(<polyline points="{}"/>)", line) : "", markers);
  }
  return svg + "</svg>";
}

std::string bar_chart(double width, std::span<const Bar> bars) {
  constexpr double kPitch = 38;
  constexpr double kFigureWidth = 90;
  const double longest = std::ranges::max(bars, {}, &Bar::value).value;
  std::string svg = open_svg(width, kPitch * static_cast<double>(bars.size()), "time of each kernel");
  double top = 0;
  for (const Bar& bar : bars) {
    const double length = std::max(1.0, (width - kFigureWidth) * bar.value / longest);
    svg += fmt::format(R"(<g class="{}"><text y="{}">{}</text><rect y="{}" width="{:.1f}" height="14" rx="2"/>)"
                       R"(<text class="figure" x="{:.1f}" y="{}">{}</text></g>)",
                       bar.style, top + 12, escaped(bar.name), top + 17, length, length + 6, top + 28,
                       escaped(bar.figure));
    top += kPitch;
  }
  return svg + "</svg>";
}

}  // namespace blockscale::cli
