//! Line charts as SVG files.

use std::path::Path;

use anyhow::Context;
use plotters::prelude::*;

const PANEL_SIZE: (u32, u32) = (520, 400);
const PANELS_IN_A_ROW: usize = 3;
/// Okabe and Ito's palette, which colour-blind readers can tell apart, and one more.
const COLOURS: [RGBColor; 9] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(153, 153, 153),
    RGBColor(136, 34, 85),
];

pub struct PlotSeries {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub struct PlotPanel {
    pub title: String,
    pub x_label: String,
    /// The y axis is logarithmic, since delays span orders of magnitude.
    pub y_label: String,
    pub series: Vec<PlotSeries>,
}

pub fn write_svg(path: &Path, title: &str, panels: &[PlotPanel]) -> anyhow::Result<()> {
    let columns = panels.len().clamp(1, PANELS_IN_A_ROW);
    let rows = panels.len().div_ceil(columns).max(1);
    let mut svg = String::new();
    {
        let size = (PANEL_SIZE.0 * columns as u32, PANEL_SIZE.1 * rows as u32 + 40);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let areas = page.titled(title, ("sans-serif", 22))?.split_evenly((rows, columns));
        for (panel, area) in panels.iter().zip(areas) {
            draw(panel, &area)?;
        }
        page.present()?;
    }
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

fn draw(
    panel: &PlotPanel,
    area: &DrawingArea<SVGBackend, plotters::coord::Shift>,
) -> anyhow::Result<()> {
    let drawable = |series: &PlotSeries| -> Vec<_> {
        series
            .points
            .iter()
            .copied()
            .filter(|(x, y)| x.is_finite() && y.is_finite() && *y > 0.0)
            .collect()
    };
    let (xs, ys): (Vec<_>, Vec<_>) = panel.series.iter().flat_map(drawable).unzip();
    let bounds = |values: &[f64]| {
        let extreme =
            |pick: fn(f64, f64) -> f64| values.iter().copied().reduce(pick).unwrap_or(1.0);
        (extreme(f64::min), extreme(f64::max))
    };
    let ((left, right), (bottom, top)) = (bounds(&xs), bounds(&ys));
    let right = if right > left { right } else { left + 1.0 };
    let mut chart = ChartBuilder::on(area)
        .caption(&panel.title, ("sans-serif", 18))
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(left..right, (bottom / 2.0..top * 2.0).log_scale())?;
    let short = |value: &f64| format!("{}", (value * 1e4).round() / 1e4);
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(&panel.x_label)
        .y_desc(&panel.y_label)
        .x_label_formatter(&short)
        .y_label_formatter(&short);
    mesh.label_style(("sans-serif", 15))
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .draw()?;
    for (series, colour) in panel.series.iter().zip(COLOURS.iter().cycle()) {
        let style = colour.stroke_width(2);
        let line = chart.draw_series(LineSeries::new(drawable(series), style))?;
        line.label(&series.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE.mix(0.8));
    Ok(legend.draw()?)
}
