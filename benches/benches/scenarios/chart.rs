//! The README's chart.

use plotters::prelude::*;

/// Each line is a name, and the percentage of calls answered in time at each load.
pub(crate) fn draw(
    path: &str,
    lines: [(&str, Vec<(f64, f64)>); 3],
) -> Result<(), Box<dyn std::error::Error>> {
    let area = SVGBackend::new(path, (720, 340)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(
            "Calls answered in time, of those that the upstream could serve",
            ("sans-serif", 20),
        )
        .margin(14)
        .x_label_area_size(42)
        .y_label_area_size(48)
        .build_cartesian_2d(0.8..5.1, 0.0..102.0)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_desc("Load, as a multiple of the upstream's capacity")
        .y_label_formatter(&|share| format!("{share:.0}%"))
        .draw()?;
    let colours = [RGBColor(0, 114, 178), RGBColor(120, 120, 120), RGBColor(213, 94, 0)];
    for ((name, points), colour) in lines.into_iter().zip(colours) {
        let line = chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;
        line.label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::MiddleRight)
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
