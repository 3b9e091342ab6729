//! How many retries a route may have.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tower_outbound_core::InvalidSetting;
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{Moment, nonzero, or_panic};

const BUCKETS: u32 = 10;

/// Calls are counted without the lock or the clock, and booked this many at a time.
const BATCH: u32 = 16;

/// The retries that a route may have: a share of its recent calls, plus a reserve.
///
/// The default is 20% plus 10 a second, over 10 s. An upstream that is down then sees 1.2 times
/// its usual load, not 3 times, and a quiet route can still retry 100 times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RetryBudget {
    ratio: f64,
    reserve: f64,
    window: Duration,
}

impl RetryBudget {
    /// Within any `window`, allows `ratio` retries for each call plus `per_second`.
    ///
    /// # Panics
    ///
    /// If `ratio` is negative or not a number, or `window` is zero.
    #[track_caller]
    pub fn new(ratio: f64, per_second: u32, window: Duration) -> Self {
        or_panic(Self::try_new(ratio, per_second, window))
    }

    /// [`new`](Self::new), with an error in place of the panic.
    pub fn try_new(ratio: f64, per_second: u32, window: Duration) -> Result<Self, InvalidSetting> {
        if !(ratio.is_finite() && ratio >= 0.0) {
            return Err(InvalidSetting::new("budget.ratio", "must be a number, zero or greater"));
        }
        let window = nonzero("budget.window", window)?;
        Ok(Self { ratio, reserve: f64::from(per_second) * window.as_secs_f64(), window })
    }
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self::new(0.2, 10, Duration::from_secs(10))
    }
}

/// One route's budget.
pub(crate) struct Account {
    budget: RetryBudget,
    unbooked: AtomicU32,
    /// Oldest first, each a tenth of the window long.
    buckets: Mutex<VecDeque<Bucket>>,
}

struct Bucket {
    opened: Moment,
    calls: u64,
    retries: u64,
}

impl Account {
    pub(crate) fn new(budget: RetryBudget) -> Self {
        Self { budget, unbooked: AtomicU32::new(0), buckets: Mutex::default() }
    }

    #[inline]
    pub(crate) fn deposit(&self) {
        if self.unbooked.fetch_add(1, Relaxed) + 1 >= BATCH {
            self.book(&mut self.buckets.lock());
        }
    }

    /// Drops what has left the window, and books the counted calls.
    fn book(&self, buckets: &mut VecDeque<Bucket>) {
        let (now, window) = (Moment::now(), self.budget.window);
        while buckets.front().is_some_and(|bucket| bucket.opened + window <= now) {
            buckets.pop_front();
        }
        let calls = u64::from(self.unbooked.swap(0, Relaxed));
        match buckets.back_mut() {
            Some(bucket) if now < bucket.opened + window / BUCKETS => bucket.calls += calls,
            _ => buckets.push_back(Bucket { opened: now, calls, retries: 0 }),
        }
    }

    /// Takes one retry, if there is one. Check and debit are one step.
    pub(crate) fn withdraw(&self) -> bool {
        let mut buckets = self.buckets.lock();
        self.book(&mut buckets);
        let (calls, retries) =
            buckets.iter().fold((0, 0), |sum, it| (sum.0 + it.calls, sum.1 + it.retries));
        let allowed =
            (retries + 1) as f64 <= self.budget.ratio * calls as f64 + self.budget.reserve;
        if let (true, Some(bucket)) = (allowed, buckets.back_mut()) {
            bucket.retries += 1;
        }
        allowed
    }

    /// Gives back a retry that was not made after all.
    pub(crate) fn refund(&self) {
        if let Some(bucket) = self.buckets.lock().iter_mut().rfind(|bucket| bucket.retries > 0) {
            bucket.retries -= 1;
        }
    }

    pub(crate) fn has_debts(&self) -> bool {
        let owes =
            |bucket: &Bucket| bucket.retries > 0 && bucket.opened.elapsed() < self.budget.window;
        self.buckets.lock().iter().any(owes)
    }
}
