// The report's style sheet. A series has one of the classes s0 to s7, `peer` or `floor`, which sets its colour, --c.
#pragma once

#include <string_view>

namespace blockscale::cli {

inline constexpr int kSeriesColours = 8;

inline constexpr std::string_view kPageStyle = R"css(
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2130; --soft: #5b6475; --rule: #e2e5eb;
        --bad: #c22a2a; }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151c; --card: #1b202a; --ink: #e6e9f0; --soft: #9aa3b5; --rule: #2d3442; --bad: #ff7b7b; }
}
.s0 { --c: #2f7de1 } .s1 { --c: #e8790f } .s2 { --c: #12a37f } .s3 { --c: #b25ddb }
.s4 { --c: #d9a800 } .s5 { --c: #e0568c } .s6 { --c: #25b0cf } .s7 { --c: #9a6b3f }
.peer { --c: var(--ink) } .floor { --c: var(--soft) } .bad { --c: var(--bad); color: var(--bad) }
* { box-sizing: border-box }
body { margin: 0 auto; padding: 28px 20px 48px; max-width: 1200px; background: var(--page); color: var(--ink);
       font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 26px } h2 { margin: 40px 0 6px; font-size: 20px }
p { margin: 6px 0 } header p, footer, small, th, .tiles span { color: var(--soft) }
footer { margin-top: 36px; font-size: 13px; max-width: 80ch }
code { font: 13px ui-monospace, monospace }
figure, .tiles div, .rows, .alert { margin: 0; padding: 12px 16px; background: var(--card);
                                    border: 1px solid var(--rule); border-radius: 8px }
.alert { margin-top: 14px } .alert.bad { border-color: var(--bad); font-weight: 600 }
.tiles, .charts { display: grid; gap: 12px; margin: 14px 0 12px }
.tiles { grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)) }
.tiles b { display: block; font-size: 22px } .tiles span { font-size: 13px }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)) }
figcaption { margin-bottom: 6px; font-weight: 600 } small { font-weight: 400; font-size: 13px }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; font-size: 13px }
i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 50%; background: var(--c) }
i.floor { width: 20px; height: 4px; border-top: 2px dashed var(--c); border-radius: 0; background: none }
svg { display: block; width: 100% } text { fill: var(--soft); font-size: 12px } text.figure { fill: var(--ink) }
.grid { stroke: var(--rule) } .axis { stroke: var(--soft); fill: none }
polyline { fill: none; stroke: var(--c); stroke-width: 2; stroke-linejoin: round }
.floor polyline { stroke-dasharray: 6 4; stroke-width: 1.5 } .floor rect { opacity: .35 }
circle, rect { fill: var(--c) } circle { stroke: var(--card) } circle:hover { stroke: var(--ink); stroke-width: 2 }
.rows { overflow-x: auto; padding: 4px 8px }
table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: 4px 8px; text-align: right } th { padding-block: 8px }
th:nth-child(1), td:nth-child(1), th:nth-child(3), td:nth-child(3) { text-align: left }
tr.first td { border-top: 1px solid var(--rule) } tbody tr:hover { background: var(--page) }
.share { display: inline-block; width: 80px; height: 8px; margin-left: 8px; border-radius: 4px;
         background: linear-gradient(90deg, var(--c) var(--share), var(--rule) 0) }
@media print { figure, tr { break-inside: avoid } * { print-color-adjust: exact } }
)css";

}  // namespace blockscale::cli
