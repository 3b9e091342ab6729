//! How the metrics layer attaches to a call.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::{Call, Ending, State};
use crate::site::Hook;
use crate::time::Moment;
use crate::{CallReport, Route};

/// Something that happened in the course of a call.
#[derive(Clone, Copy, Debug)]
pub enum CallEvent {
    /// It began to wait for a slot or socket.
    Queued,
    /// It stopped waiting.
    Dequeued,
    /// An attempt failed on a connection that had died in the pool.
    StaleConnection,
    /// Another attempt follows.
    Retry {
        /// A short, fixed name for the cause.
        reason: &'static str,
        /// The wait before it.
        backoff: Duration,
    },
}

/// Watches calls.
pub trait CallObserver: Any + Send + Sync {
    /// The route under which it counts its calls.
    fn route(&self) -> &Route;

    /// The address of those counts, which tells them from another layer's.
    fn address(&self) -> usize;

    /// Reports an event of a call. It must not touch the call, which may be locked.
    fn event(&self, event: CallEvent);

    /// Reports, once, that a call has ended. `note` is what was given to [`Call::observe`].
    fn finished(&self, note: u8, ending: Ending, report: &CallReport, began: Moment, now: Moment);
}

impl Call {
    /// Reports this call to `own`, or else to the observer that its site holds.
    #[inline]
    pub fn observe(&mut self, own: Option<Arc<dyn CallObserver>>, note: u8) {
        self.edit(|state| state.observer = Some((Hook(own), note)));
    }

    /// The observer of this call or of the one that it serves.
    pub(super) fn nearest_observer<'a>(
        &'a self,
        state: &'a State,
    ) -> Option<&'a Arc<dyn CallObserver>> {
        let own = state.observer.as_ref().map(|(hook, _)| hook.get(&self.0.site.observer));
        own.or_else(|| self.0.inherited.as_ref()?.observer.as_ref())
    }

    /// The [address](CallObserver::address) of this record's own observer, until the call ends.
    pub fn observer_address(&self) -> Option<usize> {
        Some(self.0.state.lock().observer.as_ref()?.0.get(&self.0.site.observer).address())
    }

    /// The route under which the call is counted.
    pub fn observed_route(&self) -> Option<Route> {
        Some(self.nearest_observer(&self.0.state.lock())?.route().clone())
    }

    /// Tells the observer, if there is one.
    pub fn emit(&self, event: CallEvent) {
        self.emit_locked(&self.0.state.lock(), event);
    }

    pub(super) fn emit_locked(&self, state: &State, event: CallEvent) {
        if let Some(observer) = self.nearest_observer(state) {
            observer.event(event);
        }
    }

    /// Notes what the server says it spent on the call.
    pub fn set_server_time(&self, time: Duration) {
        self.0.state.lock().report.server = Some(time);
    }
}
