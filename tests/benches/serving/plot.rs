//! Curves over a logarithmic axis that starts at 1, as SVG.

use std::path::Path;

use plotters::prelude::*;

/// Told apart with any kind of colour vision.
pub const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(120, 120, 120),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(213, 94, 0),
];

pub struct Axes {
    pub x: &'static str,
    pub y: &'static str,
    /// Whether the curves leave room for the legend below, and not above.
    pub is_rising: bool,
}

/// Writes nothing without a `folder`.
pub fn write(
    folder: Option<&Path>,
    name: &str,
    title: &str,
    axes: Axes,
    curves: &[(String, Vec<(f64, f64)>)],
) -> anyhow::Result<()> {
    let Some(file) = folder.map(|folder| crate::from_root(folder).join(name)) else {
        return Ok(());
    };
    let points = curves.iter().flat_map(|(_, points)| points);
    let (right, top) =
        points.fold((1.0f64, 0.0f64), |(right, top), (x, y)| (right.max(*x), top.max(*y)));
    let area = SVGBackend::new(&file, (480, 340)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 18))
        .margin(14)
        .set_left_and_bottom_label_area_size(44)
        .build_cartesian_2d((1.0..right).log_scale().base(2.0), 0.0..top * 1.1)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).x_label_formatter(&|x| format!("{x:.0}"));
    mesh.x_desc(axes.x).y_desc(axes.y).draw()?;
    for (((name, points), colour), width) in curves.iter().zip(COLOURS).zip([3, 1, 1, 1, 1]) {
        let style = colour.stroke_width(width);
        let legend = move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style);
        chart.draw_series(LineSeries::new(points.clone(), style))?.label(name).legend(legend);
    }
    chart
        .configure_series_labels()
        .position(if axes.is_rising {
            SeriesLabelPosition::LowerRight
        } else {
            SeriesLabelPosition::UpperRight
        })
        .background_style(WHITE.mix(0.6))
        .draw()?;
    Ok(area.present()?)
}
