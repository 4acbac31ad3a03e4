//! Bars of each contender's share of the baseline, with their intervals, as SVG.

use crate::contender::{CONTENDERS, Driver, Vmm};
use crate::summary::{Setup, Workload};

const PANELS: usize = 3;
const LABEL_WIDTH: usize = 210;
const PANEL_WIDTH: usize = 220;
/// The length of a bar that is as fast as the baseline.
const UNIT: f64 = 150.0;
const TOP: usize = 60;
const ROW: usize = 20;

fn colour(contender: &str) -> &'static str {
    match CONTENDERS.iter().find(|it| it.name == contender).map(|it| (it.driver, it.vmm)) {
        Some((Driver::None, _)) => "#bbb",
        Some((_, Vmm::Ringfence(_))) => "#4c9be8",
        _ => "#e8a04c",
    }
}

fn panel(workload: &Workload, left: usize) -> String {
    let length = |share: f64| share.min(1.2) * UNIT;
    let bottom = TOP + ROW * workload.rows.len();
    let mut shapes = format!(
        "<g transform='translate({left})'><text y='{}' font-weight='bold'>{}</text>\n\
        <path d='M{UNIT} {TOP}V{bottom}' stroke='#888' stroke-dasharray='3'/>\n",
        TOP - 8,
        workload.name
    );
    for (row, y) in workload.rows.iter().zip((TOP + ROW / 2..).step_by(ROW)) {
        let Some(share) = row.of_baseline else { continue };
        let [bar, low, high] = [share.median, share.low, share.high].map(length);
        shapes += &format!(
            "<path d='M0 {y}H{bar:.0}' stroke='{}' stroke-width='14'/>\
            <path d='M{low:.0} {y}H{high:.0}' stroke='#222'/>\
            <text x='{high:.0}' dx='4' y='{y}' dy='4'>{:.2}</text>\n",
            colour(row.contender),
            share.median
        );
    }
    shapes + "</g>\n"
}

pub fn of(setup: &Setup) -> String {
    let shown = &setup.workloads[..setup.workloads.len().min(PANELS)];
    let rows = shown.first().map_or(&[][..], |workload| &workload.rows);
    let (width, height) = (LABEL_WIDTH + PANELS * PANEL_WIDTH, TOP + ROW * (rows.len() + 1));
    let hardware = if setup.emulated { "emulated" } else { "real" };
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
        font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='#fff'/>\n\
        <text x='10' y='22' font-size='14'>Throughput as a share of no protection: {}, on \
        {hardware} hardware. Medians, with 95% intervals.</text>\n",
        setup.title
    );
    for (row, y) in rows.iter().zip((TOP + ROW / 2..).step_by(ROW)) {
        svg += &format!("<text x='10' y='{y}' dy='4'>{}</text>\n", row.contender);
    }
    svg.extend(shown.iter().zip((LABEL_WIDTH..).step_by(PANEL_WIDTH)).map(|(it, x)| panel(it, x)));
    svg + "</svg>\n"
}
