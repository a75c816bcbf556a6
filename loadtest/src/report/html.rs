//! One page with no script and no link to anything. All text in it is escaped.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Report;
use super::plots::{COLOURS, plots};
use super::text::Rows;
use crate::units::time;

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 1360px; margin: 0 auto; padding: 16px 24px; overflow-wrap: anywhere }
h1 { font-size: 15px; color: #57606a; margin: 0 0 8px } h2 { font-size: 18px; margin: 28px 0 6px } h3 { font-size: 15px; margin: 16px 0 4px }
.answer { border-left: 6px solid; padding: 2px 12px; margin: 10px 0 }
.answer p { margin: 2px 0; color: #57606a } .answer .sentence { font-size: 21px; font-weight: 600; color: #1b1f24 }
.answer .warning { color: #7a4d00 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 12px 20px; margin-top: 16px }
figure { margin: 0 } figcaption { font-weight: 600 } svg { width: 100%; height: auto }
.note { color: #57606a } .table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 3px 12px; text-align: right; border-bottom: 1px solid #d8dee4 } :is(th, td):first-child { text-align: left; padding-left: 0 }
";

fn table(rows: &Rows) -> Markup {
    html! {
        div.table { table {
            tr { @for cell in &rows[0] { th { (cell) } } }
            @for row in &rows[1..] { tr { @for cell in row { td { (cell) } } } }
        } }
    }
}

fn name(report: &Report) -> String {
    format!("{}{}", report.label, if report.is_simulated { " (simulated)" } else { "" })
}

/// A column for each report, without the rows that none has a figure for.
fn side_by_side(reports: &[Report]) -> Rows {
    let column = |report: &Report| {
        let figures = &report.shown().figures;
        let times = [
            ("time to first token", &figures.ttft),
            ("time per output token", &figures.tpot),
            ("gap between chunks", &figures.gap),
        ];
        let times = times.map(|(name, spread)| {
            (
                format!("{name}, median / p99"),
                spread.as_ref().map(|s| format!("{} / {}", time(s.p50), time(s.p99))),
            )
        });
        let totals = figures.totals().map(|(name, value)| (name.to_owned(), value));
        Vec::from_iter([(String::new(), Some(name(report)))].into_iter().chain(totals).chain(times))
    };
    let columns = Vec::from_iter(reports.iter().map(column));
    let rows =
        (0..columns[0].len()).filter(|row| columns.iter().any(|column| column[*row].1.is_some()));
    let cells =
        |row: usize| columns.iter().map(move |column| column[row].1.clone().unwrap_or("-".into()));
    rows.map(|row| [columns[0][row].0.clone()].into_iter().chain(cells(row)).collect()).collect()
}

/// The page for one report, or for several side by side.
pub fn page(reports: &[Report]) -> String {
    let is_alone = reports.len() == 1;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Load test: " (Vec::from_iter(reports.iter().map(name)).join(", ")) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { "Tandem load test" }
                @for (report, colour) in reports.iter().zip(COLOURS.iter().cycle()) {
                    section.answer style={ "border-color: rgb(" (colour.0) "," (colour.1) "," (colour.2) ")" } {
                        p.sentence { @if !is_alone { (report.label) ": " } (report.answer()) }
                        p { "Targets: " (report.targets) }
                        @if is_alone { p { (report.model) " at " (report.server) ". " (report.workload) } }
                        @for warning in report.warnings() { p.warning { "⚠ " (warning) } }
                    }
                }
                div.plots {
                    @for plot in plots(reports) { figure { figcaption { (plot.title) } (PreEscaped(plot.svg())) } }
                }
                p.note {
                    "Dashed lines are targets. Times count from the moment that a request was due. "
                    "For a sweep, percentiles and figures are those of the highest rate that met the targets."
                }
                h2 { "Figures" }
                (table(&side_by_side(reports)))
                @for report in reports {
                    h2 { (name(report)) }
                    p.note { (report.model) " at " (report.server) ", " (report.created) br; (report.workload) }
                    @if report.is_sweep { (table(&report.rates())) }
                    h3 { (report.detail_title()) }
                    (table(&report.shown().figures.latencies()))
                    ul { @for line in report.shown().figures.shortfalls() { li { (line) } } }
                }
            }
        }
    };
    page.into_string()
}
