//! A snapshot as text.

use std::collections::BTreeMap;
use std::fmt;

use comfy_table::{CellAlignment, Table, presets};
use tower_outbound_core::Phase;
use tower_outbound_core::internal::Brief;
use tower_outbound_core::kit::Figure;

use crate::{Replica, RouteSnapshot, Snapshot};

const COLUMNS: [&str; 12] = [
    "route",
    "limit",
    "in flight",
    "waiting",
    "peak",
    "dialling",
    "active",
    "idle",
    "calls",
    "failed",
    "reused",
    "dials",
];

fn row(route: &RouteSnapshot) -> impl Iterator<Item = String> {
    let sockets = route.sockets.as_ref();
    let figures = [
        route.limit,
        Some(route.in_flight),
        route.waiting,
        Some(route.peak_demand),
        sockets.map(|sockets| sockets.dialling),
        sockets.and_then(|sockets| sockets.all.active),
        sockets.and_then(|sockets| sockets.all.idle),
        Some(route.calls),
        Some(route.errors.values().sum()),
        route.reused,
        sockets.map(|sockets| sockets.dials),
    ];
    let figures =
        figures.into_iter().map(|figure| figure.map_or("-".into(), |figure| figure.to_string()));
    [route.route.clone()].into_iter().chain(figures)
}

/// What does not fit a column, as lines of `label: name count, name count`.
fn details(route: &RouteSnapshot, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let counts = |counts: Option<&BTreeMap<&str, u64>>| -> Vec<_> {
        counts.into_iter().flatten().map(|(label, count)| format!("{label} {count}")).collect()
    };
    let phases = || Phase::ALL.iter().map(|phase| phase.as_str());
    let is_wait = |name: &&str| !phases().chain(["total", "dial"]).any(|known| known == *name);
    let waits = route.latency.keys().copied().filter(is_wait);
    let names = ["total"].into_iter().chain(waits).chain(phases());
    let latency = names.filter_map(|name| Some((name, route.latency.get(name)?)));
    let latency = latency.map(|(name, it)| format!("{name} {}/{}", Brief(it.p50), Brief(it.p99)));
    let sockets = route.sockets.as_ref();
    let open = sockets.map(|it| {
        [
            ("HTTP/1.1", it.http1.open),
            ("HTTP/2", it.http2.open),
            ("upgraded", it.upgraded),
            ("detached", it.detached),
        ]
    });
    let open: BTreeMap<_, _> = open.into_iter().flatten().filter(|(_, count)| *count > 0).collect();
    let figures = route.figures.iter().filter(|(name, _)| **name != Figure::LIMIT);
    let upstream = [("failed", route.upstream_failures), ("throttled", route.throttled)];
    let upstream: BTreeMap<_, _> = upstream.into_iter().filter(|(_, count)| *count > 0).collect();
    let lines = [
        ("figures", figures.map(|(name, value)| format!("{name} {value}")).collect()),
        ("p50/p99", latency.collect()),
        ("open", counts(Some(&open))),
        ("closed", counts(sockets.map(|sockets| &sockets.closes))),
        ("upstream", counts(Some(&upstream))),
        ("errors", counts(Some(&route.errors))),
        ("expired in", counts(Some(&route.expiries))),
        ("retries", counts(route.retries.as_ref())),
        ("not retried", counts(route.refused_retries.as_ref())),
    ];
    write!(f, "\n {}", route.route)?;
    for (label, items) in lines.iter().filter(|(_, items)| !items.is_empty()) {
        write!(f, "\n   {label}: {}", items.join(", "))?;
    }
    for replica in route.replicas.iter().filter(|_| route.replicas.len() > 1) {
        let Replica { address, state, calls, failures, latency, .. } = replica;
        write!(
            f,
            "\n   {address}: {state}, {calls} calls, {failures} failed, {}",
            Brief(*latency)
        )?;
    }
    Ok(())
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(COLUMNS);
        let total = Some(&self.total).filter(|_| self.routes.len() != 1);
        table.add_rows(self.routes.iter().chain(total).map(|route| row(route).collect::<Vec<_>>()));
        table
            .column_iter_mut()
            .skip(1)
            .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        f.write_str(&table.trim_fmt())?;
        self.routes.iter().filter(|route| route.calls > 0).try_for_each(|route| details(route, f))
    }
}
