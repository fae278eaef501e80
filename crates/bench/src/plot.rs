//! A benchmark's times as an SVG bar chart.

use super::Report;

const LABEL_WIDTH: f64 = 130.0;
const BAR_WIDTH: f64 = 440.0;
const ROW_HEIGHT: f64 = 38.0;
const TOP: f64 = 58.0;
const COLOURS: [&str; 2] = ["#1f5fa8", "#e0a030"];

/// The SVG text of a chart with each variant's device and wall time, and the modelled limit.
pub fn plot(report: &Report) -> String {
    let longest =
        report.rows.iter().flat_map(|row| [row.device_s, row.wall_s]).fold(1e-9, f64::max);
    let width = |seconds: f64| BAR_WIDTH * seconds / longest;
    let bottom = TOP + ROW_HEIGHT * report.rows.len() as f64;
    let text = |x: f64, y: f64, style: &str, words: &str| {
        format!(r#"<text x="{x:.0}" y="{y}" {style}>{words}</text>"#)
    };

    let mut shapes = vec![
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        text(12.0, 22.0, r#"font-weight="bold""#, &report.caption()),
        text(LABEL_WIDTH, 44.0, &format!(r#"fill="{}""#, COLOURS[0]), "■ device time"),
        text(LABEL_WIDTH + 110.0, 44.0, &format!(r#"fill="{}""#, COLOURS[1]), "■ wall time"),
    ];
    for (index, row) in report.rows.iter().enumerate() {
        let top = TOP + ROW_HEIGHT * index as f64;
        shapes.push(text(LABEL_WIDTH - 8.0, top + 19.0, r#"text-anchor="end""#, &row.variant));
        let bars = [(row.device_s, row.device_gain, top), (row.wall_s, row.wall_gain, top + 15.0)];
        for ((seconds, gain, y), colour) in bars.into_iter().zip(COLOURS) {
            let width = width(seconds);
            shapes.push(format!(r#"<rect x="{LABEL_WIDTH}" y="{y}" width="{width:.1}" height="14" fill="{colour}"/>"#));
            let gain =
                gain.filter(|_| index > 0).map(|gain| format!(" ({gain:.1}×)")).unwrap_or_default();
            shapes.push(text(
                LABEL_WIDTH + width + 6.0,
                y + 11.0,
                "",
                &format!("{seconds:.1} s{gain}"),
            ));
        }
    }
    let limit = LABEL_WIDTH + width(report.limit_device_s.min(longest));
    shapes.push(format!(
        r#"<path d="M{limit:.1} {TOP}V{bottom}" stroke="black" stroke-dasharray="3"/>"#
    ));
    shapes.push(text(limit - 4.0, bottom + 14.0, "", "modelled limit"));

    let size = format!(r#"width="{}" height="{}""#, LABEL_WIDTH + BAR_WIDTH + 110.0, bottom + 26.0);
    let font = r#"font-family="sans-serif" font-size="12""#;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} {font}>\n{}\n</svg>\n",
        shapes.join("\n")
    )
}
