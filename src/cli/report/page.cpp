#include "cli/report/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "cli/report/page_style.h"
#include "cli/report/plot.h"
#include "cli/report/table.h"

namespace blockscale::cli {
namespace {

using Rows = std::vector<const Row*>;

constexpr double kChartWidth = 540;
constexpr double kChartHeight = 310;

// In the order in which each key first appears.
template <class Key>
std::vector<std::pair<std::string, Rows>> group_by(const Rows& rows, const Key& key_of) {
  std::vector<std::pair<std::string, Rows>> groups;
  std::map<std::string, size_t> places;
  for (const Row* row : rows) {
    const auto [place, is_new] = places.emplace(key_of(*row), groups.size());
    if (is_new) groups.emplace_back(place->first, Rows{});
    groups[place->second].second.push_back(row);
  }
  return groups;
}

std::vector<std::pair<std::string, Rows>> by_kernel(const Rows& rows) {
  return group_by(rows, [](const Row& row) { return row.name(); });
}

int64_t size_along(char axis, const Row& row) {
  const ProductSize& size = row.point->size;
  if (axis == 'm') return size.m;
  return axis == 'n' ? size.n : size.k;
}

size_t distinct_sizes(char axis, const Rows& rows) {
  std::set<int64_t> sizes;
  for (const Row* row : rows) sizes.insert(size_along(axis, *row));
  return sizes.size();
}

std::string figure(std::string_view title, std::string_view detail, std::string_view svg) {
  return fmt::format("<figure><figcaption>{} <small>{}</small></figcaption>{}</figure>\n", escaped(title),
                     escaped(detail), svg);
}

// The rows of one operation.
class Section {
 public:
  Section(const Profile& profile, const Rows& rows) : profile_(profile), rows_(rows) {
    // A wrong answer's time is listed, but not drawn.
    std::ranges::copy_if(rows, std::back_inserter(drawn_),
                         [](const Row* row) { return row->was_timed() && row->disposition == Disposition::kPassed; });
    int colours = 0;
    for (const auto& [name, own] : by_kernel(rows)) {
      styles_[name] = own.front()->kernel != nullptr ? fmt::format("s{}", colours++ % kSeriesColours) : "peer";
    }
  }

  std::string html(std::string_view heading) const {
    std::string text = fmt::format("<section><h2>{}</h2>\n", escaped(heading));
    if (!drawn_.empty())
      text += fmt::format("{}<div class=\"charts\">\n{}{}</div>\n", legend(), roofline(), time_charts());
    return text + table() + "</section>\n";
  }

 private:
  std::string legend() const {
    std::string items;
    for (const auto& [name, rows] : by_kernel(drawn_)) {
      items += fmt::format(R"(<span><i class="{}"></i>{}</span>)", styles_.at(name), escaped(name));
    }
    return fmt::format(R"(<div class="legend">{}<span><i class="floor"></i>measured limit</span></div>)", items);
  }

  // A series for each kernel, with where(row) giving a point's x and y.
  template <class Where>
  void add_kernels(std::vector<Series>& series, const Rows& rows, bool joined, const Where& where) const {
    for (const auto& [name, own] : by_kernel(rows)) {
      Series& one = series.emplace_back(Series{styles_.at(name), joined});
      for (const Row* row : own) {
        one.points.push_back(where(*row));
        one.points.back().tip = fmt::format("{}, {}: {} µs, {:.0f}% of the floor's speed", name, row->point->label(0),
                                            rounded(row->us()), 100 * row->floor_share());
      }
    }
  }

  // Where there is no product, only the memory's roof is left.
  std::string roofline() const {
    const bool multiplies = drawn_.front()->cost.flops > 0;
    const auto where = [&](const Row& row) {
      const auto bytes = static_cast<double>(row.cost.bytes);
      return multiplies ? Point{row.cost.flops / bytes, row.tflops()} : Point{bytes / 1e6, row.gb_per_s()};
    };
    const double ridge = 1e3 * profile_.tflops / profile_.gb_per_s;
    std::set<double> xs;
    for (const Row* row : drawn_) xs.insert(where(*row).x);
    if (multiplies) xs.insert(ridge);
    std::vector<Series> series{{"floor"}};
    for (const double x : {*xs.begin() / 2, multiplies ? ridge : *xs.begin(), *xs.rbegin() * 2}) {
      series.front().points.push_back({x, multiplies ? profile_.tflops * std::min(x / ridge, 1.0) : profile_.gb_per_s});
    }
    add_kernels(series, drawn_, false, where);
    const Axes axes{multiplies ? "FLOP per byte" : "MB read and written", multiplies ? "TFLOP/s" : "GB/s", false,
                    kChartWidth, kChartHeight};
    return figure("Roofline", "higher is better", log_plot(axes, series));
  }

  // The size is the dimension that the sweep varies most.
  std::string time_charts() const {
    const auto charts_along = [&](char axis) {
      return group_by(drawn_, [&](const Row& row) { return row.point->label(axis); });
    };
    const char axis = std::ranges::min({'m', 'n', 'k'}, {}, [&](char one) { return charts_along(one).size(); });
    std::string charts;
    for (const auto& [label, rows] : charts_along(axis)) {
      charts += distinct_sizes(axis, rows) > 1 ? figure(label, "lower is better", time_over_size(axis, rows))
                                               : figure(rows.front()->point->label(0), "shorter is better", bars(rows));
    }
    return charts;
  }

  std::string time_over_size(char axis, const Rows& rows) const {
    const auto size = [&](const Row& row) { return static_cast<double>(size_along(axis, row)); };
    std::vector<Series> series{{"floor"}};
    for (const Row* row : rows) {
      if (row->kernel != nullptr) series.front().points.push_back({size(*row), row->floor.us()});
    }
    add_kernels(series, rows, true, [&](const Row& row) { return Point{size(row), row.us()}; });
    const bool tokens = axis == 'm' && !rows.front()->point->model.name.empty();
    return log_plot({tokens ? "tokens" : std::string(1, axis), "µs per call", true, kChartWidth, kChartHeight}, series);
  }

  std::string bars(const Rows& rows) const {
    const auto bar = [](const std::string& style, const std::string& name, double us) {
      return Bar{style, name, us, rounded(us) + " µs"};
    };
    std::vector<Bar> bars{bar("floor", "floor", rows.front()->floor.us())};
    for (const Row* row : rows) bars.push_back(bar(styles_.at(row->name()), row->name(), row->us()));
    return bar_chart(kChartWidth, bars);
  }

  std::string timing_cells(const Row& row) const {
    if (!row.was_timed()) return R"(<td colspan="6"></td>)";
    const double percent = 100 * row.floor_share();
    return fmt::format(
        R"(<td>{}</td><td>{:.1f}%</td><td>{}</td><td>{:.1f}%<span class="share {}" style="--share:{:.0f}%">)"
        "</span></td><td>{}</td><td>{}</td>",
        rounded(row.us()), 100 * row.outcome.timing.spread, rounded(row.floor.us()), percent, styles_.at(row.name()),
        percent, row.cost.flops > 0 ? rounded(row.tflops()) : "–", rounded(row.gb_per_s()));
  }

  std::string table() const {
    std::string body;
    const Case* previous = nullptr;
    for (const Row* row : rows_) {
      const bool first = std::exchange(previous, row->point) != row->point;
      body +=
          fmt::format(
              R"(<tr class="{} {}"><td>{}</td><td>{}</td><td><i class="{}"></i>{}{}</td>{}<td>{}</td><td>{}</td></tr>)",
              first ? "first" : "", row->disposition == Disposition::kIncorrect ? "bad" : "",
              first ? escaped(row->point->label()) : "", first ? std::to_string(row->point->size.m) : "",
              styles_.at(row->name()), escaped(row->name()), row->selected ? " <small>selected</small>" : "",
              timing_cells(*row), row->was_checked() ? fmt::format("{:.1e}", row->outcome.rel_error) : "",
              name_of(row->disposition)) +
          '\n';
    }
    return R"(<div class="rows"><table><thead><tr><th>case</th><th>m</th><th>kernel</th><th>µs</th><th>spread</th>)"
           "<th>floor, µs</th><th>of the floor's "
           "speed</th><th>TFLOP/s</th><th>GB/s</th><th>error</th><th>check</th></tr>"
           "</thead><tbody>\n" +
           body + "</tbody></table></div>\n";
  }

  const Profile& profile_;
  const Rows& rows_;
  Rows drawn_;
  std::map<std::string, std::string> styles_;  // By kernel.
};

std::string tile(std::string_view value, std::string_view meaning) {
  return fmt::format("<div><b>{}</b><span>{}</span></div>", escaped(value), escaped(meaning));
}

std::string header(const Profile& profile) {
  const Device& device = profile.device;
  std::string facts = fmt::format("blockscale {} · ", BLOCKSCALE_VERSION);
  facts += device.is_cpu() ? fmt::format("threads: {}", device.cores)
                           : fmt::format("sm_{}, {} SMs", device.arch->sm, device.cores);
  if (profile.cublas_version) facts += " · cuBLAS " + *profile.cublas_version;
  for (const auto& [name, text] : profile.tags) facts += fmt::format(" · {}: {}", name, text);

  std::string tiles;
  if (profile.tflops > 0) {
    tiles +=
        tile(profile.tflops < 1 ? rounded(1e3 * profile.tflops) + " GFLOP/s" : rounded(profile.tflops) + " TFLOP/s",
             "a loop that only multiplies");
    tiles += tile(rounded(profile.gb_per_s) + " GB/s", "a loop that only reads");
  }
  const int64_t passed = std::ranges::count(profile.rows, Disposition::kPassed, &Row::disposition);
  tiles += tile(fmt::format("{} of {}", passed, profile.rows.size()), "rows match the reference");

  std::string alerts;
  const auto alert = [&](const std::string& text) {
    alerts += fmt::format(R"(<p class="alert bad">{}</p>)", escaped(text));
  };
  if (profile.mismatches() > 0)
    alert(fmt::format("Rows that gave a wrong answer: {}. The charts leave them out.", profile.mismatches()));
  constexpr double kBeyondNoise = 1.15;
  if (std::ranges::any_of(profile.rows,
                          [](const Row& row) { return row.was_timed() && row.floor_share() > kBeyondNoise; })) {
    alerts +=
        R"(<p class="alert">Some rows beat their floor: the device was busy while that was measured, or they are )"
        "small enough to stay in the cache.</p>";
  }
  if (std::ssize(profile.rows) < profile.planned_rows) {
    alert(fmt::format("This is {} of the sweep's {} rows{}.", profile.rows.size(), profile.planned_rows,
                      profile.error ? ": " + *profile.error : ""));
  }
  return fmt::format("<header><h1>{}</h1><p>{}</p><p><code>{}</code></p></header>\n{}<div class=\"tiles\">{}</div>\n",
                     escaped(device.name), escaped(facts), escaped(profile.command), alerts, tiles);
}

constexpr std::string_view kMethod =
    "A time is the median of a burst of calls that take turns among copies of their data, so that the cache is cold. "
    "The "
    "spread runs from the first quartile to the third. The floor is the longer of two times measured in the same run: "
    "reading the operation's bytes, and its arithmetic alone. The error is the relative L2 distance from the "
    "reference. "
    "cuBLAS multiplies the same numbers, dequantized beforehand to 16 bits, and is set against the same floor.";

}  // namespace

std::string report_page(const Profile& profile) {
  Rows rows;
  for (const Row& row : profile.rows) rows.push_back(&row);
  std::string sections;
  for (const auto& [heading, own] : group_by(rows, [](const Row& row) { return row.point->heading(); })) {
    sections += Section(profile, own).html(heading);
  }
  return fmt::format(R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>blockscale on {}</title><style>{}</style></head>
<body>{}{}<footer>{}</footer></body></html>
)",
                     escaped(profile.device.name), kPageStyle, header(profile), sections, kMethod);
}

}  // namespace blockscale::cli
