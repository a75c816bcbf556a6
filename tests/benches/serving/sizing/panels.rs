//! A grid of plots of goodput against the limit on gaps, as one SVG.

use std::path::Path;

use plotters::prelude::*;

use crate::plot::COLOURS;

const PANEL_WIDTH: u32 = 330;
const PANEL_HEIGHT: u32 = 260;
const TITLE_HEIGHT: u32 = 30;

pub struct Panel {
    pub title: String,
    /// Each has a name, and points of milliseconds and goodput. The first is drawn widest.
    pub curves: Vec<(String, Vec<(f64, f64)>)>,
}

/// The first panel has the legend for all.
pub fn write(file: &Path, title: &str, rows: &[Vec<Panel>]) -> anyhow::Result<()> {
    let file = crate::from_root(file);
    let columns = rows[0].len();
    let size = (columns as u32 * PANEL_WIDTH, rows.len() as u32 * PANEL_HEIGHT + TITLE_HEIGHT);
    let page = SVGBackend::new(&file, size).into_drawing_area();
    page.fill(&WHITE)?;
    let areas = page.titled(title, ("sans-serif", 20))?.split_evenly((rows.len(), columns));
    for (index, (panel, area)) in rows.iter().flatten().zip(&areas).enumerate() {
        let limits = Vec::from_iter(panel.curves[0].1.iter().map(|(limit, _)| *limit));
        let left = limits.iter().copied().fold(f64::MAX, f64::min);
        let right = limits.iter().copied().fold(0.0, f64::max);
        let goodputs =
            panel.curves.iter().flat_map(|(_, points)| points).map(|(_, goodput)| *goodput);
        let top = 1.1 * goodputs.fold(1e-3, f64::max);
        let mut chart = ChartBuilder::on(area)
            .caption(&panel.title, ("sans-serif", 13))
            .margin(12)
            .x_label_area_size(34)
            .y_label_area_size(48)
            .build_cartesian_2d((left..right).log_scale().with_key_points(limits), 0.0..top)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).y_labels(6).x_label_formatter(&|limit| format!("{limit:.0}"));
        mesh.x_desc("limit on gaps, ms").y_desc("requests/s a GPU").draw()?;
        for (((name, points), colour), width) in panel.curves.iter().zip(COLOURS).zip([4, 2, 2]) {
            let style = colour.stroke_width(width);
            let series = chart.draw_series(LineSeries::new(points.clone(), style))?;
            series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
        }
        if index == 0 {
            chart.configure_series_labels().position(SeriesLabelPosition::LowerRight).draw()?;
        }
    }
    Ok(page.present()?)
}
