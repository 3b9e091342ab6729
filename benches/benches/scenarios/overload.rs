//! Ten workers, limit 10, deadline 250 ms: the share of attainable calls answered in time.

use benches::peers;
use tower::timeout::Timeout;
use tower::{Layer, ServiceBuilder};
use tower_outbound::Client;
use tower_outbound::limit::RouteLimitLayer;

use crate::Targets;
use crate::world::{DEADLINE, Outcome, Stage, WORKLOADS, Work, simulate};

fn ours(work: Work, stages: &[Stage]) -> Vec<Outcome> {
    simulate(work, stages, |upstream| {
        Client::builder()
            .timeout(DEADLINE)
            .limit(|limit| limit.limit(10))
            .into_layer()
            .layer(upstream)
    })
}

fn fifo(work: Work, stages: &[Stage]) -> Vec<Outcome> {
    simulate(work, stages, |upstream| Timeout::new(peers::limit(10).layer(upstream), DEADLINE))
}

fn reject(work: Work, stages: &[Stage]) -> Vec<Outcome> {
    simulate(work, stages, |upstream| {
        ServiceBuilder::new()
            .timeout(DEADLINE)
            .layer(RouteLimitLayer::new(10).max_queue(0))
            .service(upstream)
    })
}

pub(crate) fn run(targets: &mut Targets) {
    let steady = |load| Stage::new(60.0, 10, load);
    // The last stage of each is the one that is scored.
    let columns = [
        // Longer, since a minute has only 300 bursts and the comparison is to one point.
        ("bursts", vec![Stage { burst: 20, seconds: 600.0, ..steady(0.5) }]),
        ("0.9x", vec![steady(0.9)]),
        ("1.2x", vec![steady(1.2)]),
        ("2x", vec![steady(2.0)]),
        ("5x", vec![steady(5.0)]),
        ("after 5x", vec![Stage::new(20.0, 10, 5.0), Stage::new(20.0, 10, 0.7)]),
        (
            "slower",
            vec![Stage { slowdown: 0.3, ..Stage::new(20.0, 10, 5.0) }, Stage::new(20.0, 10, 5.0)],
        ),
    ];
    println!("\nOverload: % of attainable calls answered in time");
    println!("{:<30}{}", "", columns.each_ref().map(|(name, _)| format!("{name:>9}")).concat());
    let table = |name: &str, client: fn(Work, &[Stage]) -> Vec<Outcome>| {
        WORKLOADS.map(|work| {
            let row = columns
                .each_ref()
                .map(|(_, stages)| client(work, stages)[stages.len() - 1].share());
            println!(
                "{name:<19}{:<11}{}",
                format!("{work:?}"),
                row.map(|share| format!("{share:>9.1}")).concat()
            );
            row
        })
    };
    let (fifo, reject, ours) =
        (table("timeout over FIFO", fifo), table("reject when full", reject), table("ours", ours));
    if let Ok(path) = std::env::var("CHART") {
        let worst = |rows: [[f64; 7]; 3]| {
            (1..5).map(move |at| rows.iter().map(|row| row[at]).fold(100.0, f64::min))
        };
        let lines = [
            ("tower-outbound", ours),
            ("reject when full", reject),
            ("timeout over a FIFO semaphore", fifo),
        ];
        let lines = lines.map(|(name, rows)| {
            (name, [0.9, 1.2, 2.0, 5.0].into_iter().zip(worst(rows)).collect())
        });
        crate::chart::draw(&path, lines).expect("the chart can be written");
    }
    let all = |columns: std::ops::Range<usize>, floor: f64| {
        ours.iter().all(|row| row[columns.clone()].iter().all(|share| *share >= floor))
    };
    targets.check("at least 90% at 1.2x, 2x and 5x", all(2..5, 90.0));
    let keeps_up = ours
        .iter()
        .zip(fifo)
        .all(|(ours, fifo)| (0..2).all(|column| ours[column] >= fifo[column] - 1.0));
    targets.check("at most one point below FIFO under capacity", keeps_up);
    targets.check("at least 97% in the 20 s after a surge", all(5..6, 97.0));
    targets.check("at least 90% after the upstream has become 3.3 times as slow", all(6..7, 90.0));
}
