//! The end of an exchange and of a call: giving back what they held.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::Waker;

use http::Version;

use super::slot::HeldSlot;
use super::{Call, Stage, State};
use crate::socket::{Lease, Parting};
use crate::sync::MutexGuard;
use crate::time::Moment;
use crate::{Error, ErrorKind};

/// How a call or an exchange ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// A response arrived, and was read or dropped.
    Answered,
    /// It failed or expired.
    Failed(ErrorKind),
    /// Its future was dropped.
    Cancelled,
}

impl Ending {
    /// Whether a clock ended it.
    pub fn is_timeout(self) -> bool {
        matches!(self, Self::Failed(kind) if kind.is_timeout())
    }
}

/// What an exchange held, to be given back once the record is unlocked.
#[derive(Default)]
struct Holdings {
    lease: Option<(Lease, Parting)>,
    slot: Option<HeldSlot>,
    upload: Option<Waker>,
}

impl Holdings {
    #[inline]
    fn give_back(&mut self, call: &Call, now: Option<Moment>) {
        // The socket first, so that the call that gets the slot finds it idle.
        if let Some((lease, parting)) = self.lease.take() {
            lease.end(parting, now);
        }
        if let Some(slot) = &self.slot {
            slot.release(call);
        }
        if let Some(upload) = &self.upload {
            upload.wake_by_ref();
        }
    }
}

impl Call {
    #[inline]
    fn take_holdings(&self, state: &mut State, ending: Ending, now: Option<Moment>) -> Holdings {
        let stage = std::mem::replace(&mut state.response, Stage::Closed);
        let unanswered = stage == Stage::Awaited && self.is_checked_out();
        let cut = std::mem::take(&mut state.uploading);
        let mut upload = None;
        if cut {
            self.0.upload_cut.store(true, Relaxed);
            upload = state.rare.as_mut().and_then(|rare| rare.upload_waker.take());
        }
        let parting = match ending {
            _ if !self.is_checked_out() => Parting::Clean,
            _ if ending.is_timeout() && unanswered => Parting::Unanswered,
            _ if ending.is_timeout() || cut => Parting::Abandoned,
            Ending::Cancelled if unanswered => Parting::Abandoned,
            Ending::Answered if stage == Stage::Streaming => Parting::Unread,
            _ if state.report.status.is_some_and(|status| !status.is_success()) => {
                Parting::Declined
            }
            _ => Parting::Clean,
        };
        let lease = state.lease.take().map(|lease| (lease, parting));
        Holdings { lease, slot: state.take_slot(ending, now), upload }
    }

    /// Ends the exchange whatever state it is in. The call goes on.
    pub(crate) fn close_exchange(&self, ending: Ending) {
        let mut state = self.0.state.lock();
        if state.response == Stage::Closed {
            return;
        }
        let now = self.now();
        let mut holdings = self.take_holdings(&mut state, ending, now);
        if state.queued {
            self.stop_clock(&mut state, now);
        }
        drop(state);
        holdings.give_back(self, now);
    }

    /// Ends the exchange if both directions are done, and then the call if its response was read.
    #[inline]
    pub(super) fn settle(&self, mut state: MutexGuard<'_, State>, now: Option<Moment>) {
        if state.uploading || matches!(state.response, Stage::Awaited | Stage::Streaming) {
            return;
        }
        let now = now.or_else(|| self.now());
        if state.consumed {
            return self.conclude(state, Ending::Answered, now);
        }
        let mut holdings = self.take_holdings(&mut state, Ending::Answered, now);
        drop(state);
        holdings.give_back(self, now);
    }

    pub(crate) fn upload_ended(&self) {
        let mut state = self.0.state.lock();
        if std::mem::take(&mut state.uploading) {
            self.settle(state, None);
        }
    }

    /// Notes that the caller has all of the response.
    #[inline]
    pub(crate) fn consumed(&self) {
        let mut state = self.0.state.lock();
        state.consumed = true;
        self.settle(state, None);
    }

    #[inline]
    pub(crate) fn response_dropped(&self, generation: u8, ended: bool, ends_call: bool) {
        if self.is_over() {
            return;
        }
        if !self.discard_download(Some(generation)) || (ended && self.let_upload_finish()) {
            return;
        }
        if ends_call {
            self.finish(Ending::Answered);
        } else {
            self.close_exchange(Ending::Answered);
        }
    }

    /// A server that answers with success before the upload is complete still wants the rest.
    fn let_upload_finish(&self) -> bool {
        let mut state = self.0.state.lock();
        if !state.uploading || !state.report.status.is_some_and(|status| status.is_success()) {
            return false;
        }
        if let Some(end_by) = state.budget.and_then(|budget| budget.end_by) {
            self.expire_by(&mut state, end_by, ErrorKind::DeadlineExceeded);
        }
        // An HTTP/2 upload occupies no socket, and hyper never lets go of one that has stalled.
        if state.report.version == Some(Version::HTTP_2) {
            drop(state);
            self.release_slot();
        }
        true
    }

    /// Ends the call now, with everything that it holds. Only the first ending counts.
    pub(crate) fn finish(&self, ending: Ending) {
        let mut state = self.0.state.lock();
        if state.ending.is_some() {
            return;
        }
        let hedge = state.rare.as_mut().and_then(|rare| rare.hedge.take());
        let children = [state.child.clone(), hedge];
        let waker = state.waker.take();
        self.conclude(state, ending, self.now());
        children.into_iter().flatten().for_each(|child| child.finish(ending));
        self.discard_download(None);
        if let (Some(waker), true) = (waker, ending.is_timeout()) {
            waker.wake();
        }
    }

    #[inline]
    fn conclude(&self, mut state: MutexGuard<'_, State>, ending: Ending, now: Option<Moment>) {
        if state.ending.is_some() {
            return;
        }
        state.ending = Some(ending);
        self.0.over.store(true, Release);
        let mut holdings = self.take_holdings(&mut state, ending, now);
        self.stop_clock(&mut state, now);
        state.report.total = now.zip(self.0.started).map(|(now, started)| now - started);
        if let Some(rare) = &mut state.rare {
            (rare.alarm, rare.read_ahead_alarm) = (None, None);
        }
        let listing = state.listing.take();
        let Some(((hook, note), now)) = state.observer.take().zip(now) else {
            drop(state);
            drop(listing);
            return holdings.give_back(self, now);
        };
        let mut report = state.report.clone();
        self.complete_report(&state, &mut report);
        drop(state);
        drop(listing);
        holdings.give_back(self, Some(now));
        let began = self.0.started.unwrap_or(now);
        hook.get(&self.0.site.observer).finished(note, ending, &report, began, now);
    }

    /// The error for whoever goes on using a call that has ended.
    #[cold]
    pub fn ended_error(&self) -> Error {
        let state = self.0.state.lock();
        let (ending, expiry) = (state.ending, state.expiry);
        let note = state.rare.as_ref().and_then(|rare| rare.expiry_note.clone());
        drop(state);
        let mut error = match ending {
            Some(Ending::Failed(kind)) => self.error(kind),
            _ => self.error(ErrorKind::Other).with_note("the call had already ended"),
        };
        if let Some((expiry, _)) = expiry.filter(|(_, kind)| *kind == error.kind()) {
            error.0.timeout = Some(expiry.length());
            error.0.note = note;
        }
        error
    }
}
