//! What the servers ran, what the callers were told, and the promises that were broken.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{LazyLock, Mutex};

use bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Promise {
    Limits,
    Deadline,
    AtMostOnce,
    Budget,
    Bodies,
    NoLeak,
}

impl Promise {
    pub(crate) const ALL: [(Self, &str); 6] = [
        (Self::Limits, "calls and sockets never exceed their limits"),
        (Self::Deadline, "no call outlives its deadline"),
        (Self::AtMostOnce, "a plain POST runs at most once, and \"never sent\" is never a lie"),
        (Self::Budget, "servers see no more repeats than the retry budget allows"),
        (Self::Bodies, "bodies arrive byte for byte, or as an error"),
        (Self::NoLeak, "no slot, waiter, socket, task or gauge is left"),
    ];
}

pub(crate) struct Ledger {
    runs: Vec<AtomicU8>,
    reported_unprocessed: Vec<AtomicBool>,
    pub(crate) violations: Mutex<Vec<(Promise, String)>>,
}

/// The calls with these ids are POSTs without a key.
pub(crate) fn is_plain_post(id: usize) -> bool {
    id.is_multiple_of(3)
}

/// The request body of call `id`, which is its response body too.
pub(crate) fn payload(id: usize) -> Bytes {
    static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
        let mut rng = fastrand::Rng::with_seed(0);
        std::iter::repeat_with(|| rng.u8(..)).take(1 << 20).collect()
    });
    let mut rng = fastrand::Rng::with_seed(id as u64);
    let longest = match rng.u8(..) {
        0 => 400_000,
        1..20 => 20_000,
        20..200 => 300,
        _ => 0,
    };
    let start = rng.usize(..500_000);
    NOISE.slice(start..start + rng.usize(..=longest))
}

impl Ledger {
    pub(crate) fn new(calls: usize) -> Self {
        Self {
            runs: (0..calls).map(|_| AtomicU8::new(0)).collect(),
            reported_unprocessed: (0..calls).map(|_| AtomicBool::new(false)).collect(),
            violations: Mutex::default(),
        }
    }

    pub(crate) fn check(&self, promise: Promise, holds: bool, detail: impl FnOnce() -> String) {
        if !holds {
            self.violations.lock().unwrap().push((promise, detail()));
        }
    }

    pub(crate) fn ran(&self, id: usize) {
        self.runs[id].fetch_add(1, SeqCst);
    }

    pub(crate) fn reported_unprocessed(&self, id: usize) {
        self.reported_unprocessed[id].store(true, SeqCst);
    }

    /// How often a server ran a call that had run before.
    pub(crate) fn repeats(&self) -> u64 {
        self.runs.iter().map(|runs| u64::from(runs.load(SeqCst).saturating_sub(1))).sum()
    }

    /// Compares the two sides, once nothing is in flight. Returns how many calls ran twice or more.
    pub(crate) fn audit(&self) -> usize {
        for (id, (runs, unprocessed)) in
            self.runs.iter().zip(&self.reported_unprocessed).enumerate()
        {
            let (runs, unprocessed) = (runs.load(SeqCst), unprocessed.load(SeqCst));
            self.check(Promise::AtMostOnce, runs <= 1 || !is_plain_post(id), || {
                format!("POST {id} ran {runs} times")
            });
            self.check(Promise::AtMostOnce, runs == 0 || !unprocessed, || {
                format!("call {id} ran, though reported unprocessed")
            });
        }
        self.runs.iter().filter(|runs| runs.load(SeqCst) > 1).count()
    }
}
