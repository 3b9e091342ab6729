//! Percentiles of a route's latest calls.

use std::time::Duration;

/// The last `N` durations, in microseconds. Sorting is put off until a percentile is asked for.
#[derive(Debug, Default)]
pub struct RecentLatency<const N: usize> {
    ring: Vec<u32>,
    next: usize,
    sorted: Vec<u32>,
    unsorted: usize,
}

fn micros(duration: Duration) -> u32 {
    duration.as_micros().try_into().unwrap_or(u32::MAX)
}

impl<const N: usize> RecentLatency<N> {
    /// Adds a sample, in place of the oldest.
    #[inline]
    pub fn record(&mut self, duration: Duration) {
        match self.ring.get_mut(self.next) {
            Some(oldest) => *oldest = micros(duration),
            None => self.ring.push(micros(duration)),
        }
        self.next = (self.next + 1) % N;
        self.unsorted = self.unsorted.saturating_add(1);
    }

    /// The `quantile` (0 to 1) of the samples up to `ceiling`, if there are `at_least` of those.
    pub fn quantile(
        &mut self,
        quantile: f64,
        ceiling: Duration,
        at_least: usize,
    ) -> Option<Duration> {
        if self.unsorted > self.sorted.len() / 8 {
            self.sorted.clone_from(&self.ring);
            self.sorted.sort_unstable();
            self.unsorted = 0;
        }
        let ceiling = micros(ceiling);
        let count = self.sorted.partition_point(|sample| *sample <= ceiling);
        let rank = ((count as f64 * quantile) as usize).min(count.checked_sub(1)?);
        (count >= at_least).then(|| Duration::from_micros(self.sorted[rank].into()))
    }
}
