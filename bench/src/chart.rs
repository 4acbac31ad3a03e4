//! Panels of bars side by side, with a row for each contender, as SVG.

use crate::contender::{Contender, Driver, LEVELS, Vmm};

const LABEL_WIDTH: usize = 270;
const PANEL_WIDTH: usize = 160;
/// Of a bar whose share is 1.
const FULL_LENGTH: f64 = 105.0;
const TOP: usize = 60;
const ROW: usize = 20;

pub struct Bar {
    pub share: f64,
    pub interval: Option<(f64, f64)>,
    pub label: String,
}

pub struct Panel {
    pub title: String,
    /// One for each row.
    pub bars: Vec<Option<Bar>>,
}

fn colour(contender: &str) -> &'static str {
    match Contender::named(contender).map(|it| (it.driver, it.vmm)) {
        Some((Driver::None, _)) => "#bbb",
        Some((_, Vmm::Qemu | Vmm::CloudHypervisor)) => "#e8a04c",
        _ => "#4c9be8",
    }
}

fn middles() -> impl Iterator<Item = usize> {
    (TOP + ROW / 2..).step_by(ROW)
}

fn panel(panel: &Panel, rows: &[&str], left: usize) -> String {
    let length = |share: f64| share.min(1.2) * FULL_LENGTH;
    let mut shapes = format!(
        "<g transform='translate({left})'><text y='{}' font-weight='bold'>{}</text>\n\
        <path d='M{FULL_LENGTH} {TOP}v{}' stroke='#888' stroke-dasharray='3'/>\n",
        TOP - 8,
        panel.title,
        ROW * rows.len()
    );
    for ((bar, contender), y) in panel.bars.iter().zip(rows).zip(middles()) {
        let Some(Bar { share, interval, label }) = bar else { continue };
        let (low, high) = interval.unwrap_or((*share, *share));
        let [bar, low, high] = [*share, low, high].map(length);
        shapes += &format!(
            "<path d='M0 {y}H{bar:.1}' stroke='{}' stroke-width='14'/>",
            colour(contender)
        );
        if interval.is_some() {
            shapes += &format!("<path d='M{low:.0} {y}H{high:.0}' stroke='#222'/>");
        }
        shapes += &format!("<text x='{high:.0}' dx='4' y='{y}' dy='4'>{label}</text>\n");
    }
    shapes + "</g>\n"
}

pub fn sheet(width: usize, height: usize, title: &str, shapes: &str) -> String {
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
        font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='#fff'/>\n\
        <text x='10' y='22' font-size='14'>{title}</text>\n{shapes}</svg>\n"
    )
}

pub fn of(title: &str, rows: &[&str], panels: &[Panel]) -> String {
    let label = |(name, y)| {
        let style = if LEVELS.contains(name) { "x='10' font-weight='bold'" } else { "x='20'" };
        format!("<text {style} y='{y}' dy='4'>{name}</text>\n")
    };
    let lefts = (LABEL_WIDTH..).step_by(PANEL_WIDTH);
    let bars = panels.iter().zip(lefts).map(|(it, left)| panel(it, rows, left));
    let shapes: String = rows.iter().zip(middles()).map(label).chain(bars).collect();
    let width = LABEL_WIDTH + panels.len().max(3) * PANEL_WIDTH;
    sheet(width, TOP + ROW * (rows.len() + 1), title, &shapes)
}
