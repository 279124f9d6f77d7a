//! `docs/speed.svg`: whole models beside the suites of operators, as bars on a logarithmic axis.

use super::{Suite, geometric_mean};
use crate::evidence::subjects;

const PANEL: f64 = 480.0;
const NAMES: f64 = 180.0;
const AXIS: f64 = 170.0;
const TOP: f64 = 62.0;
const BAR: f64 = 15.0;
const GAP: f64 = 7.0;
/// The axis ends here. A bar that passes an end is cut, and its label still has the true figure.
const ENDS: [f64; 2] = [0.5, 4.0];
const CARDS: [&str; 4] = ["#1a7f64", "#0969da", "#8250df", "#9a6700"];
const LOSS: &str = "#cf222e";
const INK: &str = "#1f2328";
const FAINT: &str = "#d0d7de";

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

fn label(x: f64, y: f64, attributes: &str, text: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{}</text>\n", escaped(text))
}

fn rule([x1, y1]: [f64; 2], [x2, y2]: [f64; 2], colour: &str, width: f64) -> String {
    format!("<path d=\"M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}\" stroke=\"{colour}\" stroke-width=\"{width}\"/>\n")
}

fn ring([x, y]: [f64; 2], colour: &str) -> String {
    format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\" fill=\"#fff\" stroke=\"{colour}\" stroke-width=\"2\"/>\n")
}

/// Some speed-ups on one card, drawn as their geometric mean.
struct Bar {
    name: String,
    colour: &'static str,
    speedups: Vec<f64>,
}

/// Draws `bars` from `left` on. The first of each name is a bar, and the others are rings on its line. Returns the drawing
/// and its height.
fn panel(left: f64, [title, key]: [&str; 2], mut bars: Vec<Bar>) -> (String, f64) {
    let names: Vec<_> = bars.iter().map(|bar| bar.name.clone()).collect();
    bars.sort_by_key(|bar| names.iter().position(|name| *name == bar.name));
    let x = |speedup: f64| left + NAMES + AXIS * (speedup.clamp(ENDS[0], ENDS[1]) / ENDS[0]).log(ENDS[1] / ENDS[0]);
    let (mut marks, mut top) = (String::new(), TOP);
    for line in bars.chunk_by(|a, b| a.name == b.name) {
        let y = top + BAR / 2.0;
        marks += &label(left + 16.0, y + 4.0, "", &line[0].name);
        let mut means = line.iter().filter_map(|bar| Some((bar, geometric_mean(&bar.speedups)?)));
        if let Some((bar, mean)) = means.next() {
            let least = bar.speedups.iter().copied().fold(mean, f64::min);
            let ink = |speedup: f64| if speedup < 1.0 { LOSS } else { INK };
            marks += &rule([x(1.0), y], [x(mean), y], bar.colour, BAR - 2.0);
            let style = format!("font-weight=\"bold\" fill=\"{}\"", ink(mean));
            marks += &label(left + NAMES + AXIS + 8.0, y + 4.0, &style, &format!("{mean:.2}×"));
            if bar.speedups.len() > 1 {
                marks += &rule([x(least), y - 6.0], [x(least), y + 6.0], ink(least), 2.5);
                let style = format!("font-size=\"11\" fill=\"{}\"", ink(least));
                marks += &label(left + NAMES + AXIS + 56.0, y + 4.0, &style, &format!("least {least:.2}×"));
            }
        }
        marks.extend(means.map(|(bar, mean)| ring([x(mean), y], bar.colour)));
        top += BAR + GAP;
    }
    let mut svg = label(left + 16.0, 24.0, "font-size=\"15\" font-weight=\"bold\"", title);
    svg += &label(left + 16.0, 42.0, "font-size=\"12\"", if bars.is_empty() { "There is no record." } else { key });
    for speedup in [0.5, 1.0, 2.0, 4.0] {
        svg += &rule([x(speedup), TOP - GAP], [x(speedup), top], if speedup == 1.0 { INK } else { FAINT }, 1.0);
        svg += &label(x(speedup), top + 15.0, "text-anchor=\"middle\" font-size=\"12\"", &format!("{speedup}×"));
    }
    (svg + &marks, top + 24.0)
}

pub(super) fn render(suites_by_card: &[Vec<Suite<'_>>]) -> String {
    let (mut models, mut operators, mut cards) = (Vec::new(), Vec::new(), Vec::new());
    for (suites, colour) in suites_by_card.iter().zip(CARDS.into_iter().cycle()) {
        cards.push((suites[0].record.card(), colour));
        for suite in suites {
            let subject = suite.record.subject.as_str();
            let whole = |name: &str| Bar { name: name.to_owned(), colour, speedups: suite.speedups(false) };
            if subjects::operator_of(subject).is_some() {
                operators.push(whole(subject));
            } else if subject.starts_with(subjects::MODEL) {
                let rows = suite.rows.iter().filter_map(|row| Some((row.name.clone(), vec![row.speedup()?])));
                models.extend(rows.map(|(name, speedups)| Bar { name, colour, speedups }));
            } else if subject == subjects::PLUGIN {
                models.push(whole("vLLM with our plug-in"));
            }
        }
    }
    let heads = [
        ["Whole models, against vLLM", "The speed of a decode step. In a name, b32 means 32 requests at once."],
        ["Operators, against the fastest peer", "A bar is a suite's geometric mean, and a tick is its worst shape."],
    ];
    let (models, operators) = (panel(0.0, heads[0], models), panel(PANEL, heads[1], operators));
    let (mut body, legend) = (models.0 + &operators.0, models.1.max(operators.1) + 10.0);
    for (index, (card, colour)) in cards.into_iter().enumerate() {
        let left = 16.0 + 230.0 * index as f64;
        let end = [left + 20.0, legend];
        body += &if index == 0 { rule([left, legend], end, colour, 12.0) } else { ring([left + 15.0, legend], colour) };
        body += &label(left + 26.0, legend + 4.0, "", card);
    }
    let (width, height) = (2.0 * PANEL, legend + 16.0);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
         font-family=\"sans-serif\" font-size=\"13\" fill=\"{INK}\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n"
    )
}
