//! The page's plots, as SVG. They hold numbers and fixed words only; names are in the page's legend.

use plotters::prelude::*;

use super::Report;
use crate::figures::{Figures, Spread};
use crate::record::Targets;
use crate::run::Run;

/// Told apart with any kind of colour vision.
pub const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(230, 159, 0),
];
/// More marks only make the page larger.
const MOST_MARKS: usize = 1500;

type Points = Vec<(f64, f64)>;

pub struct Plot {
    pub title: &'static str,
    axes: [String; 2],
    /// One for each report.
    series: Vec<Points>,
    is_joined: bool,
    /// Heights of dashed lines.
    targets: Vec<f64>,
}

impl Plot {
    /// Shows times in the unit that suits them.
    fn of_times(
        title: &'static str,
        x: &str,
        mut series: Vec<Points>,
        mut targets: Vec<f64>,
        is_joined: bool,
    ) -> Self {
        let is_short = series.iter().flatten().all(|(_, y)| *y < 2.0);
        let heights = series.iter_mut().flatten().map(|(_, y)| y).chain(&mut targets);
        heights.for_each(|y| *y *= if is_short { 1e3 } else { 1.0 });
        Self {
            title,
            axes: [x.into(), if is_short { "milliseconds" } else { "seconds" }.into()],
            series,
            is_joined,
            targets,
        }
    }

    pub fn svg(&self) -> String {
        let mut svg = String::new();
        self.draw(&mut svg).expect("drawing to a string cannot fail");
        svg
    }

    fn draw(&self, svg: &mut String) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
        let points = || self.series.iter().flatten();
        let extent = |most: f64| if most > 0.0 { most.min(1e12) * 1.05 } else { 1.0 };
        let right = extent(points().map(|point| point.0).fold(0.0, f64::max));
        let highest = points().map(|point| point.1).fold(0.0, f64::max);
        // A target far above every point would flatten them.
        let targets = Vec::from_iter(
            self.targets
                .iter()
                .copied()
                .filter(|target| *target <= 10.0 * highest || highest == 0.0),
        );
        let top = extent(targets.iter().copied().fold(highest, f64::max));

        let area = SVGBackend::with_string(svg, (440, 280)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(8)
            .x_label_area_size(42)
            .y_label_area_size(60)
            .build_cartesian_2d(0.0..right, 0.0..top)?;
        let tick = |value: &f64| format!("{}", (value * 1e6).round() / 1e6);
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(&self.axes[0]).y_desc(&self.axes[1]).x_labels(7).y_labels(7).max_light_lines(0);
        mesh.x_label_formatter(&tick).y_label_formatter(&tick).bold_line_style(BLACK.mix(0.08));
        mesh.label_style(("sans-serif", 15)).axis_desc_style(("sans-serif", 16)).draw()?;
        for target in targets {
            chart.draw_series(DashedLineSeries::new(
                [(0.0, target), (right, target)],
                6,
                4,
                BLACK.mix(0.7).into(),
            ))?;
        }
        for (points, colour) in self.series.iter().zip(COLOURS.iter().cycle()) {
            let style = if self.is_joined { colour.filled() } else { colour.mix(0.55).filled() };
            let marks = points.iter().step_by(points.len().div_ceil(MOST_MARKS).max(1));
            chart.draw_series(marks.map(|point| Circle::new(*point, 3, style)))?;
            if self.is_joined {
                chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
            }
        }
        area.present()
    }
}

/// The plots that these reports have data for, the most telling first.
pub fn plots(reports: &[Report]) -> Vec<Plot> {
    let targets = |target: fn(&Targets) -> Option<f64>| {
        Vec::from_iter(reports.iter().filter_map(|report| target(&report.targets)))
    };
    let by_rate = |figure: fn(&Figures) -> Option<f64>| {
        let point =
            |run: &Run| Some((run.rate.filter(|_| !run.was_interrupted)?, figure(&run.figures)?));
        Vec::from_iter(
            reports.iter().map(|report| report.by_rate().into_iter().filter_map(point).collect()),
        )
    };
    let curve = |title, spread: fn(&Figures) -> &Option<Spread>, target| {
        let points = |report: &Report| {
            spread(&report.shown().figures).iter().flat_map(|s| s.percentiles.clone()).collect()
        };
        Plot::of_times(
            title,
            "percentile",
            reports.iter().map(points).collect(),
            targets(target),
            true,
        )
    };
    let mut plots = Vec::new();
    if reports.iter().any(|report| report.is_sweep) {
        let offered = format!("offered {}", reports[0].unit());
        let plot = |title, y: &str, series, targets| Plot {
            title,
            axes: [offered.clone(), y.into()],
            series,
            is_joined: true,
            targets,
        };
        plots.extend([
            plot(
                "Requests within the targets",
                "% of requests",
                by_rate(|f| Some(100.0 * f.attainment)),
                targets(|t| Some(100.0 * t.attainment)),
            ),
            plot("Goodput", "good requests/s", by_rate(|f| Some(f.goodput)), Vec::new()),
            Plot::of_times(
                "Time to first token, p90",
                &offered,
                by_rate(|f| Some(f.ttft.as_ref()?.p90)),
                targets(|t| t.ttft),
                true,
            ),
        ]);
    }
    let timeline = |report: &Report| {
        report.shown().requests.iter().filter_map(|r| Some((r.due, r.ttft()?))).collect()
    };
    plots.extend([
        curve("Time to first token", |f| &f.ttft, |t| t.ttft),
        curve("Time per output token", |f| &f.tpot, |t| t.tpot),
        curve("Gap between chunks", |f| &f.gap, |t| t.gap),
        Plot::of_times(
            "Each request's time to first token",
            "seconds into the run",
            reports.iter().map(timeline).collect(),
            targets(|t| t.ttft),
            false,
        ),
    ]);
    plots.retain(|plot| plot.series.iter().any(|points| !points.is_empty()));
    plots
}
