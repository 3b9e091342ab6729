use std::fmt;
use std::hint::black_box;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{BoxFuture, poll_fn};
use http::Response;
use http_body::Body;
use http_body_util::BodyExt;
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Runtime};
use tower::Service;

/// Something that makes calls.
pub struct Contestant(Box<dyn Fn(usize) -> BoxFuture<'static, ()>>);

impl Contestant {
    /// `run` makes the given number of calls, one after another.
    pub fn new<F: Future<Output = ()> + Send + 'static>(
        run: impl Fn(usize) -> F + 'static,
    ) -> Self {
        Self(Box::new(move |calls| Box::pin(run(calls))))
    }

    /// Calls `service` with `request(index)`, and reads each response to its end.
    pub fn of<S, R, B>(service: S, request: impl Fn(usize) -> R + Clone + Send + 'static) -> Self
    where
        S: Service<R, Response = Response<B>, Error: fmt::Debug, Future: Send>
            + Clone
            + Send
            + 'static,
        B: Body<Error: fmt::Debug> + Send,
    {
        Self::new(move |calls| {
            let (mut service, request) = (service.clone(), request.clone());
            async move {
                for index in 0..calls {
                    poll_fn(|cx| service.poll_ready(cx)).await.expect("ready");
                    let call = service.call(request(index));
                    let body = call.await.expect("a response").into_body();
                    let mut body = pin!(body);
                    while body
                        .frame()
                        .await
                        .map(|frame| drop(black_box(frame.expect("a frame"))))
                        .is_some()
                    {}
                }
            }
        })
    }

    /// Makes `count` calls, one after another.
    pub fn calls(&self, count: usize) -> BoxFuture<'static, ()> {
        self.0(count)
    }
}

impl fmt::Debug for Contestant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Contestant")
    }
}

/// Runs contestants in turn, many times over, so that the machine's moods hit them all alike.
#[derive(Debug)]
pub struct Race {
    /// The runtime that the calls run on.
    pub runtime: Runtime,
    clock: ClockId,
}

impl Race {
    /// On a runtime with `threads` workers.
    pub fn new(threads: usize) -> Self {
        Self {
            runtime: Builder::new_multi_thread()
                .worker_threads(threads)
                .enable_all()
                .build()
                .expect("a runtime"),
            clock: ClockId::Monotonic,
        }
    }

    /// The same, timed by the CPU that this process uses.
    pub fn of_cpu(threads: usize) -> Self {
        Self { clock: ClockId::ProcessCPUTime, ..Self::new(threads) }
    }

    /// For each contestant, the nanoseconds in which each of `tasks` tasks makes one call: the
    /// mean of the middle half of the rounds.
    pub fn run<const N: usize>(
        &self,
        contestants: [&Contestant; N],
        tasks: usize,
        calls: usize,
        rounds: usize,
    ) -> [f64; N] {
        let mut times = [const { Vec::new() }; N];
        for round in 0..=rounds {
            for index in (0..N).map(|index| (index + round) % N) {
                let time = self.time(contestants[index], tasks, calls);
                times[index].extend((round > 0).then_some(time));
            }
        }
        times.map(|mut times| {
            times.sort();
            let middle = &times[times.len() / 4..times.len() - times.len() / 4];
            middle.iter().sum::<Duration>().as_nanos() as f64 / (middle.len() * calls) as f64
        })
    }

    fn time(&self, contestant: &Contestant, tasks: usize, calls: usize) -> Duration {
        let work: Vec<_> = (0..tasks).map(|_| contestant.calls(calls)).collect();
        let now = || Duration::try_from(clock_gettime(self.clock)).expect("a positive time");
        let began = now();
        let running: Vec<_> = work.into_iter().map(|work| self.runtime.spawn(work)).collect();
        self.runtime.block_on(futures_util::future::try_join_all(running)).expect("no panic");
        now() - began
    }
}

/// The word for a target.
pub fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

/// Whether the command line asks for `section`. With no names, it asks for all.
pub fn wanted(section: &str) -> bool {
    let mut names =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).peekable();
    names.peek().is_none() || names.any(|name| name == section)
}
