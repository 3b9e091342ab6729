//! Reading a response into memory, so that its slot and socket come free before its reader comes.

use std::future::poll_fn;
use std::task::{Context, Waker};
use std::time::Duration;

use tokio::runtime::Handle;
use tower_outbound_core::kit::{Attempt, Call};

/// A call that still waits by then starts it anew, on a runtime that is known to be running.
pub(crate) const RENEW_AFTER: Duration = Duration::from_secs(1);

/// Reads what has arrived at once, and the rest in a task.
pub(crate) fn start(call: &Call, cap: u32) {
    let cap = cap as usize;
    if cap == 0
        || Attempt::poll_buffer(call, cap, &mut Context::from_waker(Waker::noop())).is_ready()
    {
        return;
    }
    if let Ok(runtime) = Handle::try_current() {
        let call = call.clone();
        let reading = poll_fn(move |cx| Attempt::poll_buffer(&call, cap, cx));
        runtime.spawn(tokio::time::timeout(2 * RENEW_AFTER, reading));
    }
}

pub(crate) fn start_all(responses: Vec<(Call, u32)>) {
    responses.iter().for_each(|(call, cap)| start(call, *cap));
}
