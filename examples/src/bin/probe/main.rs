//! Sends real calls to a URL, and prints the waterfall, the pool table and the findings.

mod args;

use std::collections::BTreeMap;
use std::process::ExitCode;

use clap::Parser;
use futures_util::{StreamExt, stream};
use http::Request;
use serde_json::json;
use tower_outbound::{CallReport, Client, Error, RequestBody};

use args::Args;

#[derive(Default)]
struct Results {
    first: Option<CallReport>,
    slowest: Option<CallReport>,
    statuses: BTreeMap<u16, usize>,
    /// For each kind, how many and one example.
    errors: BTreeMap<&'static str, (usize, String)>,
}

impl Results {
    fn add(&mut self, result: Result<CallReport, Error>) {
        let report = result.unwrap_or_else(|error| {
            self.errors
                .entry(error.kind().as_str())
                .or_insert_with(|| (0, with_root_cause(&error)))
                .0 += 1;
            error.report().clone()
        });
        report
            .status()
            .into_iter()
            .for_each(|status| *self.statuses.entry(status.as_u16()).or_default() += 1);
        self.first.get_or_insert_with(|| report.clone());
        if self.slowest.as_ref().is_none_or(|slowest| slowest.total() < report.total()) {
            self.slowest = Some(report);
        }
    }
}

fn with_root_cause(error: &Error) -> String {
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    causes.last().map_or(error.to_string(), |cause| format!("{error}: {cause}"))
}

async fn call(client: &Client, args: &Args) -> Result<CallReport, Error> {
    let mut request = Request::new(RequestBody::default());
    (*request.method_mut(), *request.uri_mut()) = (args.method.clone(), args.url.clone());
    *request.headers_mut() = args.headers.iter().cloned().collect();
    let body = client.send(request).await?.into_body();
    let handle = body.handle();
    testkit::drain(body).await?;
    Ok(handle.report())
}

fn print_text(results: &Results, client: &Client, calls: usize) {
    let waterfalls = [("First call", &results.first), ("Slowest call", &results.slowest)];
    for (title, report) in waterfalls.into_iter().take(calls) {
        report.iter().for_each(|report| println!("{title}\n{report}\n"));
    }
    results.statuses.iter().for_each(|(status, count)| println!("{count} answered {status}"));
    println!("\n{}\n", client.metrics().snapshot());
    let findings = client.metrics().diagnose();
    findings.iter().for_each(|finding| println!("{finding}"));
    if findings.is_empty() {
        println!("No findings.");
    }
}

fn print_json(results: &Results, client: &Client) {
    let waterfall = |report: &CallReport| {
        let phases: BTreeMap<_, _> =
            report.phases().map(|(phase, time)| (phase.as_str(), time.as_secs_f64())).collect();
        let (total, version) = (
            report.total().map(|time| time.as_secs_f64()),
            report.version().map(|it| format!("{it:?}")),
        );
        json!({ "phases": phases, "total": total, "attempts": report.attempts(), "reused": report.reused(), "version": version })
    };
    let errors = results.errors.iter().map(
        |(kind, (count, example))| json!({ "kind": kind, "count": count, "example": example }),
    );
    let output = json!({
        "first": results.first.as_ref().map(waterfall),
        "slowest": results.slowest.as_ref().map(waterfall),
        "statuses": results.statuses,
        "errors": errors.collect::<Vec<_>>(),
        "pool": client.metrics().snapshot(),
        "findings": client.metrics().diagnose(),
    });
    println!("{output:#}");
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    let client = Client::builder()
        .timeout(args.deadline)
        .limit(|it| it.limit(args.limit.get()).max_queue(args.concurrency.get()))
        .build();
    let (progress, mut results) =
        (indicatif::ProgressBar::new(args.count.get() as u64), Results::default());
    let mut calls = stream::iter(0..args.count.get())
        .map(|_| call(&client, &args))
        .buffer_unordered(args.concurrency.get());
    while let Some(result) = calls.next().await {
        results.add(result);
        progress.inc(1);
    }
    progress.finish_and_clear();

    if args.json {
        print_json(&results, &client);
    } else {
        print_text(&results, &client, args.count.get());
    }
    for (count, example) in results.errors.values() {
        eprintln!("probe: {count} of {} calls failed: {example}", args.count);
    }
    if results.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
