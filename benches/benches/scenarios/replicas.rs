//! Replicas with eight workers each, of which some go bad for a minute. Half the calls are POSTs
//! without a key, and the deadline is 1 s. Every call runs real hyper on both ends.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use http::{Request, Response};
use testkit::{Dialer, Host, Network, Reply, TestBody, Upstream, get, ms, post, secs};
use tokio::time::{Instant, sleep_until};
use tower::balance::p2c::Balance;
use tower::buffer::Buffer;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PeakEwmaDiscover, PendingRequestsDiscover};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt};
use tower_outbound::{Client, Error, RequestBody, ResponseBody};

use crate::Targets;
use crate::world::Work;

const BAD_FROM: Duration = secs(10);
const BAD_UNTIL: Duration = secs(70);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    Failing,
    Flaky,
    Silent,
    Slow,
    /// Each replica in turn refuses dials for 2 s.
    Rolling,
    /// On every replica, one call in twenty takes 500 ms and one in twenty gets a 500.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Chooser {
    Ours,
    PeakEwma,
    PendingRequests,
}

#[derive(Clone, Copy)]
struct Run {
    replicas: usize,
    bad: usize,
    rate: f64,
    fault: Fault,
    seed: u64,
}

struct Figures {
    failed: f64,
    p99: Duration,
    /// Each replica's percentage of the requests of the last ten seconds, of the bad minute and of
    /// the next.
    shares: [Vec<f64>; 2],
}

fn replica(index: usize, run: Run, began: Instant) -> Upstream {
    let workers: BinaryHeap<_> = [Reverse(began); 8].into();
    let state = Mutex::new((workers, Rng::with_seed(run.seed * 100 + index as u64)));
    Upstream::new(move |seen| {
        let (workers, rng) = &mut *state.lock().unwrap();
        let is_bad = index < run.bad && (BAD_FROM..BAD_UNTIL).contains(&(seen.at - began));
        let slowdown = match (run.fault, seen.path()) {
            (Fault::Failing, _) if is_bad => return Reply::status(503).after(ms(1)),
            (Fault::Flaky, _) if is_bad && rng.f64() < 0.3 => {
                return Reply::status(503).after(ms(1));
            }
            (Fault::Silent, _) if is_bad => return Reply::hang(),
            (Fault::Slow, _) if is_bad => 10.0,
            (_, "/slow") => return Reply::ok().after(ms(500)),
            (_, "/broken") => return Reply::status(500),
            _ => 1.0,
        };
        let work = Duration::from_secs_f64(0.4 * Work::LogNormal.draw(rng) * slowdown);
        let done = workers.pop().map_or(seen.at, |Reverse(free)| free.max(seen.at)) + work;
        workers.push(Reverse(done));
        Reply::ok().after(done - seen.at)
    })
}

type Caller = BoxCloneSyncService<Request<TestBody>, Response<ResponseBody>, Error>;

/// tower's balancers get the same deadline and retries above them.
fn caller(chooser: Chooser, network: &Network, replicas: &[Upstream]) -> Caller {
    let builder = Client::builder().timeout(secs(1));
    let client = |upstream| testkit::hyper_client::<_, RequestBody>(Dialer::new(upstream));
    let list =
        ServiceList::new::<Request<RequestBody>>(replicas.iter().map(client).collect::<Vec<_>>());
    let on_response = CompleteOnResponse::default();
    match chooser {
        Chooser::Ours => Caller::new(
            builder
                .pool(|it| it.resolver(network.resolver()))
                .build_with_connector(network.clone()),
        ),
        Chooser::PeakEwma => {
            let discover =
                PeakEwmaDiscover::new::<Request<RequestBody>>(list, ms(30), secs(10), on_response);
            Caller::new(builder.into_layer().layer(Buffer::new(Balance::new(discover), 1000)))
        }
        Chooser::PendingRequests => {
            let discover = PendingRequestsDiscover::new::<Request<RequestBody>>(list, on_response);
            Caller::new(builder.into_layer().layer(Buffer::new(Balance::new(discover), 1000)))
        }
    }
}

async fn restart_in_turn(network: Network, replicas: Vec<Upstream>, began: Instant) {
    for (index, replica) in replicas.into_iter().enumerate() {
        sleep_until(began + BAD_FROM + secs(10) * index as u32).await;
        network.set(index, Host::Refusing);
        replica.restart();
        tokio::time::sleep(secs(2)).await;
        network.set(index, Host::Up(replica));
    }
}

async fn play(chooser: Chooser, run: Run, length: Duration) -> Figures {
    fastrand::seed(run.seed);
    let (began, mut rng) = (Instant::now(), Rng::with_seed(!run.seed));
    let replicas: Vec<_> = (0..run.replicas).map(|index| replica(index, run, began)).collect();
    let network = Network::of(&replicas);
    let client = caller(chooser, &network, &replicas);
    if run.fault == Fault::Rolling {
        tokio::spawn(restart_in_turn(network, replicas.clone(), began));
    }
    let (mut at, mut calls) = (Duration::ZERO, Vec::new());
    while at < length {
        let path = match rng.u8(..20) {
            0 if run.fault == Fault::Mixed => "slow",
            1 if run.fault == Fault::Mixed => "broken",
            _ => "",
        };
        let url = format!("http://api.test/{path}");
        let (call, start) = (
            client.clone().oneshot(if rng.bool() { get(url) } else { post(url, "") }),
            Instant::now(),
        );
        let call = tokio::spawn(async move {
            let is_ok = call.await.is_ok_and(|response| response.status() == 200);
            (start.elapsed(), is_ok)
        });
        calls.extend(Some(call).filter(|_| (BAD_FROM..BAD_UNTIL).contains(&at) && path.is_empty()));
        at += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / run.rate);
        sleep_until(began + at).await;
    }
    let mut calls = futures_util::future::try_join_all(calls).await.expect("no panic");
    calls.sort();
    let shares = [BAD_UNTIL, BAD_UNTIL + secs(60)].map(|end| {
        let is_within =
            |seen: &&testkit::Received| (end - secs(10)..end).contains(&(seen.at - began));
        let counts: Vec<_> = replicas
            .iter()
            .map(|it| it.received().iter().filter(is_within).count() as f64)
            .collect();
        counts.iter().map(|count| 100.0 * count / counts.iter().sum::<f64>()).collect()
    });
    let failed =
        100.0 * calls.iter().filter(|(_, is_ok)| !is_ok).count() as f64 / calls.len() as f64;
    Figures { failed, p99: calls[calls.len() * 99 / 100].0, shares }
}

fn simulate(chooser: Chooser, run: Run, length: Duration) -> Figures {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(play(chooser, run, length))
}

const FAULTS: [Fault; 5] = [Fault::None, Fault::Failing, Fault::Flaky, Fault::Silent, Fault::Slow];
const FIVE: Run = Run { replicas: 5, bad: 1, rate: 1000.0, fault: Fault::None, seed: 1 };

fn row(name: &str, figures: &[Figures]) {
    let cell =
        |it: &Figures| format!("{:>18}", format!("{:.3}% {:>4} ms", it.failed, it.p99.as_millis()));
    println!("{name:<26}{}", figures.iter().map(cell).collect::<String>());
}

pub(crate) fn run(targets: &mut Targets) {
    println!(
        "\nReplicas: failed calls and p99\n{:<26}{}",
        "",
        FAULTS.map(|it| format!("{:>18}", format!("{it:?}"))).concat()
    );
    let sparse = FAULTS.map(|fault| {
        let runs = (1..=4).map(|seed| {
            simulate(Chooser::Ours, Run { rate: 20.0, fault, seed, ..FIVE }, BAD_UNTIL)
        });
        runs.max_by(|a, b| a.failed.total_cmp(&b.failed)).expect("four runs")
    });
    row("ours, 20/s, worst of four", &sparse);
    targets.check("at most 0.5% at 20 calls a second", sparse.iter().all(|it| it.failed <= 0.5));
    // Millions of real calls take too long without optimisation.
    if cfg!(debug_assertions) {
        return;
    }
    for chooser in [Chooser::PendingRequests, Chooser::PeakEwma] {
        row(
            &format!("{chooser:?}"),
            &FAULTS.map(|fault| simulate(chooser, Run { fault, ..FIVE }, BAD_UNTIL)),
        );
    }
    let ours =
        FAULTS.map(|fault| simulate(Chooser::Ours, Run { fault, ..FIVE }, BAD_UNTIL + secs(60)));
    row("ours", &ours);
    for (name, run) in [
        ("ours, 2 replicas, 250/s", Run { replicas: 2, rate: 250.0, seed: 7, ..FIVE }),
        ("ours, 50 replicas", Run { replicas: 50, seed: 8, ..FIVE }),
        ("ours, two of five bad", Run { bad: 2, rate: 800.0, seed: 9, ..FIVE }),
    ] {
        row(name, &FAULTS.map(|fault| simulate(Chooser::Ours, Run { fault, ..run }, BAD_UNTIL)));
    }
    for fault in [Fault::Rolling, Fault::Mixed] {
        let figures = simulate(Chooser::Ours, Run { fault, seed: 10, ..FIVE }, BAD_UNTIL);
        println!("{:<26}shares {:.0?}", "", figures.shares[0]);
        row(&format!("ours, {fault:?}"), &[figures]);
    }
    let [healthy, failing, flaky, silent, slow] = &ours;
    let survives = |it: &&Figures| it.failed <= 0.05 && it.p99 <= healthy.p99.mul_f64(1.3);
    let is_fair = |shares: &Vec<f64>| shares.iter().all(|share| (15.0..=25.0).contains(share));
    targets
        .check("at most 0.05%, and p99 within 1.3x", [failing, silent, slow].iter().all(survives));
    targets.check("at most 0.2% with one that fails 30% of its calls", flaky.failed <= 0.2);
    targets.check("each of five healthy ones gets 15% to 25%", is_fair(&healthy.shares[0]));
    targets.check(
        "one that recovers has its share within a minute",
        ours.iter().all(|it| is_fair(&it.shares[1])),
    );
}
