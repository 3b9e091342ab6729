//! Overload, hedging, the adaptive limit, the breaker and the rate, in virtual time with fixed seeds.
//!
//! Exits with a failure if a target is missed.

mod adaptive;
mod breaker;
mod chart;
mod diagnosis;
mod hedging;
mod overload;
mod rate;
mod replicas;
mod stable;
mod world;

use std::process::ExitCode;

/// Counts the targets that were missed.
#[derive(Default)]
struct Targets {
    missed: usize,
}

impl Targets {
    fn check(&mut self, target: &str, met: bool) {
        println!("  {}: {target}", benches::verdict(met));
        self.missed += usize::from(!met);
    }
}

fn main() -> ExitCode {
    let mut targets = Targets::default();
    if benches::wanted("overload") {
        overload::run(&mut targets);
    }
    if benches::wanted("hedging") {
        hedging::run(&mut targets);
    }
    if benches::wanted("adaptive") {
        adaptive::run(&mut targets);
    }
    if benches::wanted("stable") {
        stable::run(&mut targets);
    }
    if benches::wanted("replicas") {
        replicas::run(&mut targets);
    }
    if benches::wanted("breaker") {
        breaker::run(&mut targets);
    }
    if benches::wanted("rate") {
        rate::run(&mut targets);
    }
    if benches::wanted("diagnosis") {
        diagnosis::run(&mut targets);
    }
    if targets.missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
