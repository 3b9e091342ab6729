//! The state of one attempt: its phase, its delivery and its two bodies.

use http::{StatusCode, Version};

use super::download::Download;
use super::upload::Upload;
use crate::error::Error;
use crate::outcome::{Ending, Received};
use crate::phase::{Delivery, Phase};
use crate::report::{ConnectionInfo, PhaseTimes};
use crate::time::Moment;

/// What the layer that makes an attempt tells those below it.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttemptOptions {
    /// The request may go out again if this attempt is never sent.
    pub may_retry: bool,
    /// It may go out again even if it was processed.
    pub repeatable: bool,
    /// It should not take a connection that has been used.
    pub new_connection: bool,
    /// It runs beside another attempt, which the report's times follow.
    pub background: bool,
}

/// How far an attempt has come. Each time is present only while what it names goes on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// What it is doing.
    pub phase: Phase,
    /// How far the request has got.
    pub delivery: Delivery,
    /// How much of the response has come.
    pub received: Received,
    /// Since when it has been in [`Phase::Queue`], earlier stays included.
    pub queued_since: Option<Moment>,
    /// Since when it has been with the transport, and in no queue.
    pub sent_since: Option<Moment>,
    /// Since when it has been connecting.
    pub connecting_since: Option<Moment>,
    /// Since when it has been uploading or waiting for the head.
    pub exchanging_since: Option<Moment>,
    /// Since when it has only been waiting for the head.
    pub awaiting_head_since: Option<Moment>,
    /// Since when bytes of the upload have been waiting for the peer.
    pub upload_stalled_since: Option<Moment>,
    /// Since when the reader of the response has been waiting for a frame.
    pub reader_waiting_since: Option<Moment>,
    /// Since when the response has been lying unread.
    pub unread_since: Option<Moment>,
    /// When the reader last got a frame.
    pub read_at: Option<Moment>,
    /// Whether the transport has asked for any of the request body.
    pub upload_polled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Exchange,
    /// It went to what seemed a transport, with more layers inside. Their attempt knows better.
    Wrapper,
    /// It only holds a response that a layer in between came by in another way.
    Substitute,
}

pub(crate) struct AttemptState {
    pub(crate) purpose: Purpose,
    pub(crate) options: AttemptOptions,
    /// The depth of the outermost layer that ends with this attempt.
    pub(crate) root: u16,
    /// The depth of the deepest layer that has held or sent the request.
    pub(crate) innermost: u16,
    /// Layers from this depth on are done.
    pub(crate) ended_from: u16,
    /// How the exchange ended, once any layer is done.
    pub(crate) ending: Option<Ending>,
    pub(crate) error: Option<Error>,
    pub(crate) phase: Phase,
    /// When the phase began. `None` while the clock stands still.
    pub(crate) since: Option<Moment>,
    pub(crate) times: PhaseTimes,
    pub(crate) started: Moment,
    pub(crate) finished: Option<Moment>,
    /// When it last ceased to wait in this process.
    pub(crate) resumed: Moment,
    pub(crate) is_sent: bool,
    pub(crate) head_at: Option<Moment>,
    pub(crate) delivery: Delivery,
    /// A layer in between made a call that may have been a copy of the request.
    pub(crate) copied: bool,
    pub(crate) connection: ConnectionInfo,
    pub(crate) head: Option<(StatusCode, Version)>,
    pub(crate) grpc_status: Option<u8>,
    pub(crate) received: Received,
    pub(crate) upload: Upload,
    pub(crate) download: Download,
}

impl AttemptState {
    #[inline]
    pub(crate) fn new(root: u16, now: Moment) -> Self {
        Self {
            purpose: Purpose::Exchange,
            options: AttemptOptions::default(),
            root,
            innermost: root,
            ended_from: u16::MAX,
            ending: None,
            error: None,
            phase: Phase::Send,
            since: Some(now),
            times: PhaseTimes::default(),
            started: now,
            finished: None,
            resumed: now,
            is_sent: false,
            head_at: None,
            delivery: Delivery::PossiblyProcessed,
            copied: false,
            connection: ConnectionInfo::default(),
            head: None,
            grpc_status: None,
            received: Received::Nothing,
            upload: Upload::default(),
            download: Download::default(),
        }
    }

    #[inline]
    pub(crate) fn awaits_head(&self) -> bool {
        self.ending.is_none() && self.received == Received::Nothing
    }

    /// Whether it waits for its turn, as opposed to a service that is not ready.
    #[inline]
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Queue | Phase::Wait(_))
            && self.since.is_some()
            && !self.options.background
    }

    #[inline]
    pub(crate) fn stop_clock(&mut self, now: Moment) {
        if let Some(since) = self.since.take() {
            self.times.add(self.phase, now.nanos_since(since));
        }
    }

    /// Time that had no better name than `Send` becomes time in `phase`, which spares the clock.
    #[inline]
    pub(crate) fn enter(&mut self, phase: Phase, now: impl FnOnce() -> Moment) {
        let is_vague = self.phase == Phase::Send && phase != Phase::Body && self.since.is_some();
        if self.phase != phase && !is_vague {
            let now = now();
            self.stop_clock(now);
            if self.phase.is_local() {
                self.resumed = now;
            }
            self.since = Some(now);
        }
        self.phase = phase;
    }

    /// Enters the phase of an attempt that has a connection.
    #[inline]
    pub(crate) fn enter_exchange(&mut self) {
        if self.awaits_head() && self.purpose == Purpose::Exchange {
            let phase = if self.upload.is_on_its_way() { Phase::Upload } else { Phase::Head };
            self.enter(phase, Moment::now);
        }
    }

    pub(crate) fn sent_at(&self) -> Option<Moment> {
        (self.is_sent && !self.phase.is_local()).then_some(self.resumed)
    }

    fn is_streaming(&self) -> bool {
        self.received == Received::Part && self.ending.is_none()
    }

    pub(crate) fn is_unread(&self) -> bool {
        self.is_streaming() && self.download.source.is_some() && self.download.reader.is_none()
    }

    pub(crate) fn progress(&self) -> Progress {
        let since = |counts: fn(Phase) -> bool| {
            self.since.filter(|_| counts(self.phase)).map(|since| since - self.times.sum(counts))
        };
        let exchanging = since(|it| matches!(it, Phase::Send | Phase::Upload | Phase::Head))
            .filter(|_| self.is_sent);
        let (upload, download) = (&self.upload, &self.download);
        Progress {
            phase: self.phase,
            delivery: self.delivery,
            received: self.received,
            queued_since: since(|it| it == Phase::Queue),
            sent_since: self.sent_at(),
            connecting_since: since(Phase::is_connecting),
            exchanging_since: exchanging,
            awaiting_head_since: (exchanging.filter(|_| !upload.is_on_its_way()))
                .max(exchanging.and(upload.ended_at)),
            // A server may stop reading until its own bytes have been read.
            upload_stalled_since: upload.stalled_since().filter(|_| !self.is_streaming()),
            reader_waiting_since: download.reader.as_ref().map(|(_, since)| *since),
            unread_since: download.read_at.or(self.head_at).filter(|_| self.is_unread()),
            read_at: download.read_at,
            upload_polled: upload.polled,
        }
    }
}
