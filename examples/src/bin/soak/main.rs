//! Runs the full client against servers that fail in every way, and checks the promises.

mod caller;
mod ledger;
mod server;
mod wire;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use clap::Parser;
use fastrand::Rng;
use http::Version;
use indicatif::ProgressBar;
use testkit::{Host, ms, secs};
use tokio::runtime::{Handle, Runtime};
use tokio::time::sleep;

use caller::{BUDGET, MAX_LIMIT, Target};
use ledger::{Ledger, Promise};

const CALLERS_PER_TARGET: usize = 20;

/// Calls over HTTP/1.1 and HTTP/2, with and without TLS, under seeded faults, all on loopback.
#[derive(Clone, Copy, Parser)]
#[command(name = "soak")]
struct Args {
    /// How many calls to make.
    #[arg(long, default_value_t = 100_000)]
    calls: usize,
    /// Decides the faults, the bodies and the settings. Timing still varies from run to run.
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

type Outcomes = BTreeMap<&'static str, usize>;

/// Changes limits and addresses, and takes servers down and up, for as long as it is polled.
async fn disturb(targets: &[Target], ledger: &Ledger, mut rng: Rng) -> Outcomes {
    loop {
        sleep(ms(20)).await;
        let target = &targets[rng.usize(..targets.len())];
        let usage = target.limits.usage(target.url).expect("a route");
        ledger.check(Promise::Limits, usage.in_use.max(usage.sockets) <= MAX_LIMIT, || {
            format!("{usage:?}")
        });
        target.limits.set_limit(rng.usize(1..=MAX_LIMIT * 2).min(MAX_LIMIT)).expect("above zero");
        let (count, index) = (target.replicas.len(), rng.usize(..target.replicas.len()));
        let up = Host::Up(target.replicas[index].clone());
        match rng.u8(..40) {
            0..4 => target.replicas[index].restart(),
            // The first stays up and listed, so that most calls get as far as a server.
            4..8 if index > 0 => target.network.set(index, Host::Refusing),
            8..10 if index > 0 => target.network.set(index, Host::Dropping),
            10..14 => target.network.answer((0..count).filter(|it| *it == 0 || rng.bool())),
            _ => target.network.set(index, up),
        }
    }
}

async fn make_calls(targets: &[Target], ledger: &Arc<Ledger>, args: Args) -> Outcomes {
    let (next, progress) = (Arc::new(AtomicUsize::new(0)), ProgressBar::new(args.calls as u64));
    let callers = targets.iter().cycle().take(targets.len() * CALLERS_PER_TARGET).map(|target| {
        let (target, ledger, next, progress) =
            (target.clone(), ledger.clone(), next.clone(), progress.clone());
        tokio::spawn(async move {
            let mut outcomes = Outcomes::new();
            while let Some(id) = Some(next.fetch_add(1, SeqCst)).filter(|id| *id < args.calls) {
                let rng = Rng::with_seed(args.seed.rotate_left(32) ^ !(id as u64));
                *outcomes.entry(target.call(&ledger, id, rng).await).or_default() += 1;
                progress.inc(1);
            }
            outcomes
        })
    });
    let mut total = Outcomes::new();
    for outcomes in futures_util::future::try_join_all(callers).await.expect("no caller panics") {
        outcomes.into_iter().for_each(|(name, count)| *total.entry(name).or_default() += count);
    }
    progress.finish_and_clear();
    total
}

/// Checks that `left` comes to report nothing.
async fn drains(ledger: &Ledger, left: impl Fn() -> Option<String>) {
    let began = Instant::now();
    while left().is_some() && began.elapsed() < secs(10) {
        sleep(ms(10)).await;
    }
    left().into_iter().for_each(|left| ledger.check(Promise::NoLeak, false, || left));
}

fn leftovers(target: &Target) -> Option<String> {
    let usage = target.limits.usage(target.url).expect("a route");
    let total = target.metrics.snapshot().total;
    let sockets = total.sockets.as_ref().map_or(0, |sockets| sockets.dialling + sockets.all.open);
    let gauges = total.in_flight + total.waiting.unwrap_or(0) + sockets;
    let held = usage.in_use + usage.waiting + usage.sockets + target.network.sockets().now();
    (held > 0 || gauges > 0)
        .then(|| format!("{usage:?}, {} sockets, {total:?}", target.network.sockets().now()))
}

/// Resident memory and open file descriptors, where `/proc` tells.
fn footprint() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field =
        |name| status.lines().find_map(|line| line.strip_prefix(name)).map_or("?", str::trim);
    let descriptors = std::fs::read_dir("/proc/self/fd")
        .map_or("?".into(), |entries| entries.count().to_string());
    format!(
        "{} resident (peak {}), {descriptors} file descriptors",
        field("VmRSS:"),
        field("VmHWM:")
    )
}

async fn soak(servers: &Runtime, ledger: &Arc<Ledger>, args: Args) {
    let (mut rng, mut targets) = (Rng::with_seed(args.seed), Vec::new());
    let kinds = [
        (None, Version::HTTP_11),
        (None, Version::HTTP_2),
        (Some("http/1.1"), Version::HTTP_11),
        (Some("h2"), Version::HTTP_11),
    ];
    for ((alpn, version), count) in kinds.into_iter().flat_map(|kind| [(kind, 1), (kind, 3)]) {
        let starts =
            (0..count).map(|_| servers.spawn(server::start(ledger.clone(), rng.u64(..), alpn)));
        let replicas = futures_util::future::try_join_all(starts).await.expect("servers");
        targets.push(Target::new(replicas, version, &mut rng));
    }
    println!("before: {}", footprint());
    let began = Instant::now();
    let outcomes = tokio::select! {
        outcomes = make_calls(&targets, ledger, args) => outcomes,
        never = disturb(&targets, ledger, rng) => never,
    };
    println!("{} calls in {:.1?}: {outcomes:?}", args.calls, began.elapsed());
    for target in &targets {
        drains(ledger, || leftovers(target)).await;
        let peak = target.network.sockets().peak();
        ledger.check(Promise::Limits, peak <= MAX_LIMIT, || format!("{peak} sockets"));
    }
    // A free resend follows a socket that had died idle, and each socket can die only once.
    let stale = targets.iter().map(|it| it.metrics.snapshot().total.retries.unwrap_or_default());
    let free: u64 = stale.filter_map(|retries| retries.get("stale_connection").copied()).sum();
    let reserve =
        f64::from(BUDGET.1) * (began.elapsed() + BUDGET.2).as_secs_f64() * targets.len() as f64;
    let (repeats, allowed) =
        (ledger.repeats(), (BUDGET.0 * args.calls as f64 + reserve) as u64 + free);
    ledger.check(Promise::Budget, repeats <= allowed, || format!("{repeats} of {allowed} repeats"));
    let dials: usize = targets.iter().map(|target| target.network.sockets().total()).sum();
    let _still_listening: Vec<_> = targets.into_iter().map(|target| target.replicas).collect();
    let tasks = || Handle::current().metrics().num_alive_tasks();
    drains(ledger, || (tasks() > 0).then(|| format!("{} tasks", tasks()))).await;
    ledger.check(Promise::Budget, free <= dials as u64, || format!("{free} free resends"));
    println!("{dials} dials; {} eligible calls ran more than once", ledger.audit());
    println!("after:  {}", footprint());
}

fn main() -> ExitCode {
    let args = Args::parse();
    let ledger = Arc::new(Ledger::new(args.calls));
    // Apart, so that the client's tasks can be counted.
    let [servers, clients] = [(); 2].map(|()| Runtime::new().expect("a runtime"));
    clients.block_on(soak(&servers, &ledger, args));

    let violations = ledger.violations.lock().unwrap();
    for (promise, words) in Promise::ALL {
        let broken: Vec<_> = violations.iter().filter(|(broken, _)| *broken == promise).collect();
        match broken.first() {
            None => println!("held:   {words}"),
            Some((_, first)) => println!(
                "BROKEN: {words} ({} times, with --seed {}): {first}",
                broken.len(),
                args.seed
            ),
        }
    }
    if violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
