//! The time that each layer adds to an in-memory call, beside its peer.

use benches::rows::{Row, layers, other_inputs};
use benches::{Race, peers, verdict, wanted};

fn print(rows: &[Row]) {
    for threads in [1, 2] {
        println!("\nAdded to one in-memory call, on {threads} thread(s)");
        println!("{:<16}{:>9}{:>9}{:>8}  target", "", "ours", "peer", "ratio");
        let race = Race::new(threads);
        for Row { name, target, bare, ours, peer } in rows {
            let [base, ours, peer] = race.run([bare, ours, peer], threads, 20_000, 21);
            let (ours, peer) = (ours - base, peer - base);
            let ratio = ours / peer;
            let target = target.map(|target| format!("{target:.1}x {}", verdict(ratio <= target)));
            let target = target.unwrap_or_default();
            println!("{name:<16}{ours:>6.0} ns{peer:>6.0} ns{ratio:>7.2}x  {target}");
        }
    }
}

/// For a profiler: our side of one row, and nothing else.
fn profile(name: &str, calls: usize) {
    let row = layers().into_iter().chain(other_inputs()).find(|row| row.name == name);
    Race::new(1).run([&row.expect("the name of a row").ours], 1, calls / 2, 1);
}

fn main() {
    peers::install_recorder();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [mode, name, calls, ..] = &arguments[..]
        && mode == "profile"
    {
        return profile(name, calls.parse().expect("a number of calls"));
    }
    if wanted("layers") {
        print(&layers());
    }
    if wanted("inputs") {
        print(&other_inputs());
    }
}
