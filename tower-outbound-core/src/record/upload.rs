//! How far a request body has got.

use std::task::Waker;

use crate::error::Error;
use crate::time::Moment;

#[derive(Default)]
pub(crate) struct Upload {
    pub(crate) exists: bool,
    /// The transport still has the body.
    pub(crate) open: bool,
    /// The transport drops each frame once it is written, so a frame's end shows progress.
    pub(crate) tracked: bool,
    /// Tracked frames that the transport has not dropped yet.
    pub(crate) frames_held: u32,
    pub(crate) polled: bool,
    /// Present while the body itself has nothing to give.
    pub(crate) waker: Option<Waker>,
    pub(crate) sent: u64,
    pub(crate) progress_at: Option<Moment>,
    pub(crate) ended_at: Option<Moment>,
    /// The body's own failure, which HTTP/2 reports only as a reset.
    pub(crate) error: Option<Error>,
}

impl Upload {
    #[inline]
    pub(crate) fn is_on_its_way(&self) -> bool {
        self.open || self.frames_held > 0
    }

    /// Since when our bytes have been waiting for the peer.
    pub(crate) fn stalled_since(&self) -> Option<Moment> {
        let is_waiting = self.frames_held > 0 || (self.open && self.waker.is_none());
        self.progress_at.filter(|_| self.tracked && is_waiting)
    }
}
