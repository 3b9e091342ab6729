use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// That many milliseconds.
pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// That many seconds.
pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Waits until `holds`, and panics with `what` if that takes ten seconds.
pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let waiting = async {
        while !holds() {
            tokio::time::sleep(ms(1)).await;
        }
    };
    tokio::time::timeout(secs(10), waiting)
        .await
        .unwrap_or_else(|_| panic!("never happened: {what}"));
}

/// Under a paused clock, returns once every other task has run as far as it can.
pub async fn settle() {
    tokio::time::sleep(ms(1)).await;
}

/// Polls `future` once, and says whether it is still pending.
pub async fn is_pending(future: &mut (impl Future + Unpin)) -> bool {
    std::future::poll_fn(|cx| Pin::new(&mut *future).poll(cx).is_pending().into()).await
}

/// Counts things that come and go.
#[derive(Clone, Debug, Default)]
pub struct Gauge(Arc<[AtomicUsize; 3]>);

/// Counted until dropped.
#[derive(Debug)]
pub(crate) struct Counted(Gauge);

impl Gauge {
    pub(crate) fn enter(&self) -> Counted {
        let [now, peak, total] = &*self.0;
        peak.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
        total.fetch_add(1, SeqCst);
        Counted(self.clone())
    }

    /// How many there are.
    pub fn now(&self) -> usize {
        self.0[0].load(SeqCst)
    }

    /// The most that there were at once.
    pub fn peak(&self) -> usize {
        self.0[1].load(SeqCst)
    }

    /// How many there have been.
    pub fn total(&self) -> usize {
        self.0[2].load(SeqCst)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0[0].fetch_sub(1, SeqCst);
    }
}
