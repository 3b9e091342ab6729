//! The connector layer's side of the limit: how many sockets a route may have, and for how long.

mod books;
mod keep_alive;
mod keeper;
mod ledger;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use tower_outbound_core::internal::{Admission, Dial, DialHook, Expiry, Moment, Timer};
use tower_outbound_core::{Error, ErrorKind, Phase};

use keeper::Keeper;
pub(crate) use ledger::Ledger;

use crate::queue::Queue;
use crate::routes::Routes;

/// A waiting dial looks again for a socket to close at this interval at most.
const MAX_REVIEW_INTERVAL: Duration = Duration::from_millis(250);

impl DialHook for Routes {
    fn admit(self: Arc<Self>, dial: &Arc<Dial>) -> Option<Admission> {
        let queue = dial.call().and_then(|call| self.ledger.queue_of(call));
        let queue = queue.unwrap_or_else(|| self.queue(dial.route(), 0));
        let keeper = Keeper::attach(dial.socket(), &self.ledger, queue.clone());
        if self.ledger.request(&keeper) {
            return None;
        }
        Some(Box::pin(wait_for_place(dial.clone(), keeper, queue)))
    }
}

/// What is left of the call's queue timeout after its wait for a slot.
fn timeout_of(dial: &Dial, queue: &Queue) -> Option<Expiry> {
    let call = dial.call()?;
    let length = queue.patience(call)?;
    let waited = call.report().spent(Phase::Queue).unwrap_or_default();
    Some(Expiry::ending(Moment::now() + length.saturating_sub(waited), length))
}

async fn wait_for_place(
    dial: Arc<Dial>,
    keeper: Arc<Keeper>,
    queue: Arc<Queue>,
) -> Result<(), Error> {
    let timeout = timeout_of(&dial, &queue);
    let resume_with = dial.enter(Phase::Queue);
    let mut interval = books::HANDOVER;
    let next_review = |interval| {
        let at = Moment::now() + interval;
        timeout.map_or(at, |timeout| timeout.at.min(at))
    };
    let (mut timer, mut review_at) = (Timer::default(), next_review(interval));
    poll_fn(|cx| {
        loop {
            // Dialling for nobody would take a place that a live call needs.
            if dial.is_orphaned() {
                return Poll::Ready(Err(dial
                    .error(ErrorKind::Connect)
                    .with_note("no longer needed")));
            }
            if keeper.ledger.poll_place(&keeper, cx.waker()) {
                dial.enter(resume_with);
                return Poll::Ready(Ok(()));
            }
            ready!(timer.poll_until(review_at, cx));
            if let Some(timeout) = timeout.filter(|timeout| timeout.at <= review_at) {
                let note =
                    format!("no free socket, {} of {} open", queue.usage().sockets, queue.limit());
                let error = dial.error(ErrorKind::QueueTimeout).with_timeout(timeout.length());
                return Poll::Ready(Err(error.with_note(note)));
            }
            keeper.ledger.review(&keeper);
            interval = (interval * 2).min(MAX_REVIEW_INTERVAL);
            review_at = next_review(interval);
        }
    })
    .await
}
