//! The meter's figures as SVG.

use super::summary::Summary;
use crate::chart::{self, Bar, Panel};
use crate::contender::{Contender, LEVELS, Part};
use crate::workload::{FILES, HEADLINES, Kind, PAGES_IN_A_FILE};

fn panel(title: String, values: Vec<Option<f64>>, full: Option<f64>, decimals: usize) -> Panel {
    let full = full.unwrap_or_else(|| values.iter().flatten().copied().fold(0.0, f64::max));
    let bar = |value: f64| Bar {
        share: value / full,
        interval: None,
        label: format!("{value:.decimals$}"),
    };
    Panel { title, bars: values.into_iter().map(|it| it.map(bar)).collect() }
}

pub fn costs(summary: &Summary) -> String {
    let (contenders, mut rows) = (summary.contenders(), Vec::new());
    for level in LEVELS {
        let has_it = |name: &&str| Contender::named(name).and_then(Contender::level) == Some(level);
        let members = Vec::from_iter(contenders.iter().copied().filter(has_it));
        rows.extend(members.first().map(|_| level).into_iter().chain(members));
    }
    rows.extend(contenders.iter().filter(|name| Contender::named(name).is_none()));
    let column =
        |value: &dyn Fn(&str) -> Option<f64>| Vec::from_iter(rows.iter().map(|it| value(it)));
    let workloads = Vec::from_iter(
        summary.workloads().filter(|it| matches!(it.kind, Kind::Basic | Kind::Disk)),
    );
    let of_disks = workloads.iter().filter(|it| it.needs_a_disk());
    let of_disks = of_disks.map(|it| (it.name, std::slice::from_ref(&it.name)));
    let mut panels = Vec::new();
    for (name, forms) in HEADLINES.into_iter().chain(of_disks) {
        let ratios = column(&|it| summary.worst(it, forms)?.posted_ratio);
        if ratios.iter().any(Option::is_some) {
            panels.push(panel(name.into(), ratios, Some(1.0), 2));
        }
    }
    panels.push(panel(
        "pinned, MiB".into(),
        column(&|it| summary.pinned_mib(it, &workloads)),
        None,
        0,
    ));
    if let Some((_, mib, _)) = summary.launch_seconds.last() {
        panels.push(panel(
            format!("launch of {mib} MiB, s"),
            column(&|it| summary.launch(it)),
            None,
            2,
        ));
    }
    let title = format!(
        "Throughput for a CPU as a share of no protection's, by what the device can reach. A model with posted interrupts, from counts in emulation, on {}.",
        summary.driver
    );
    chart::of(&title, &rows, &panels)
}

/// Of `persistent` against its cap, if the run has several.
pub fn reuse(summary: &Summary) -> Option<String> {
    const SIZE: (f64, f64) = (440.0, 200.0);
    let set = (FILES * PAGES_IN_A_FILE) as f64;
    let rows = summary.rows.iter().filter(|row| row.workload == "file-set");
    let points = Vec::from_iter(rows.filter_map(|row| {
        let Part::Cap(pages) = Contender::named(&row.contender)?.part else { return None };
        Some((f64::from(pages) / set, [row.reuse?, row.posted_ratio?]))
    }));
    let at = |x: f64, y: f64| (x * SIZE.0, (1.0 - y) * SIZE.1);
    let mut shapes = format!("<path d='M0 0V{}H{}' fill='none' stroke='#888'/>\n", SIZE.1, SIZE.0);
    for tick in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let (x, y) = at(tick, tick);
        shapes += &format!(
            "<text x='{x}' y='{}' text-anchor='middle'>{tick}</text><text x='-32' y='{y}' dy='4'>{tick}</text>\n",
            SIZE.1 + 16.0
        );
    }
    let series = [
        ("#4c9be8", "transmit maps that reuse a page"),
        ("#e8a04c", "no protection's cost over its own (a model)"),
    ];
    for (index, (colour, name)) in series.into_iter().enumerate() {
        let places = Vec::from_iter(points.iter().map(|(x, values)| at(*x, values[index])));
        let path = Vec::from_iter(places.iter().map(|(x, y)| format!("{x:.0} {y:.0}"))).join("L");
        shapes += &format!(
            "<path d='M{path}' fill='none' stroke='{colour}' stroke-width='2'/><text x='12' y='{}' fill='{colour}'>{name}</text>\n",
            10 + 16 * index
        );
        shapes.extend(
            places
                .iter()
                .map(|(x, y)| format!("<circle cx='{x:.0}' cy='{y:.0}' r='3' fill='{colour}'/>\n")),
        );
    }
    shapes += &format!(
        "<text x='{}' y='{}' text-anchor='middle'>cap, as a share of the file set</text>\n",
        SIZE.0 / 2.0,
        SIZE.1 + 36.0
    );
    let title = format!(
        "persistent, sending a set of files by sendfile. In emulation, on {}.",
        summary.driver
    );
    (points.len() > 1).then(|| {
        chart::sheet(520, 300, &title, &format!("<g transform='translate(50 45)'>\n{shapes}</g>\n"))
    })
}
