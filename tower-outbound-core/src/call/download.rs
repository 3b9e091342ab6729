//! The response body. It lives in the record, so that an expiry can drop it and a queue can have
//! it read ahead while its reader is elsewhere.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{StatusCode, Version};
use http_body::{Frame, SizeHint};

use super::read_ahead::Ahead;
use super::{Call, Ending, Stage};
use crate::body::{BoxBody, with_extra};
use crate::time::Moment;
use crate::{BoxError, Delivery, Error, Phase, ResponseBody, transport};

type NextFrame = Option<Frame<Bytes>>;

#[derive(Default)]
pub(super) struct Download {
    pub(super) body: Option<BoxBody>,
    pub(super) generation: u8,
    touched: bool,
    expires: Option<Moment>,
    /// When the head or the latest frame reached the reader.
    last_progress: Option<Moment>,
    /// Present while the reader waits.
    pub(super) reader: Option<Waker>,
    pub(super) ahead: Option<Box<Ahead>>,
}

impl Download {
    /// Polls the transport's body, and drops it as soon as it has ended.
    #[inline]
    pub(super) fn poll_source(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<NextFrame, BoxError>> {
        let Some(body) = &mut self.body else { return Poll::Ready(Ok(None)) };
        let frame = ready!(body.as_mut().poll_frame(cx)).transpose();
        if !matches!(frame, Ok(Some(_))) || body.is_end_stream() {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    /// The transport's body keeps one waker, so the task must put its own back after the reader.
    #[inline]
    pub(super) fn nudge_task(&mut self) {
        if let Some(task) = self.ahead.as_mut().and_then(|ahead| ahead.task.take()) {
            task.wake();
        }
    }
}

impl Call {
    /// Takes in the response to this call, and returns the body that its reader gets.
    pub(crate) fn answer(
        self,
        status: StatusCode,
        version: Version,
        body: Option<BoxBody>,
    ) -> ResponseBody {
        let now = self.now();
        let mut download = self.0.download.lock();
        let mut state = self.0.state.lock();
        state.report.delivery = Delivery::Answered;
        (state.report.status, state.report.version) = (Some(status), Some(version));
        let generation = download.generation.wrapping_add(1);
        download.generation = generation;
        let late = now.filter(|now| state.expiry.is_some_and(|(expiry, _)| expiry.at <= *now));
        if late.is_some() || state.ending.is_some() {
            drop((state, download));
            late.into_iter().for_each(|now| self.expire_if_due(now));
            return ResponseBody::new(self, generation, false);
        }
        if state.child.is_none() {
            self.enter(&mut state, Phase::Body, now);
        }
        state.head_at = now;
        self.expire_body(&mut state);

        let ended = body.is_none();
        let replaced = (mem::replace(&mut download.body, body), download.ahead.take());
        (download.touched, download.last_progress, download.reader) = (false, now, None);
        download.expires = state.expiry.map(|(expiry, _)| expiry.at);
        drop(download);
        let read_ahead = if ended { 0 } else { self.0.read_ahead.load(Relaxed) as usize };
        if ended {
            state.response = Stage::Received;
            self.settle(state, now);
        } else {
            state.response = Stage::Streaming;
            drop(state);
        }
        drop(replaced);

        if read_ahead > 0 {
            self.begin_reading_ahead(read_ahead);
        }
        ResponseBody::new(self, generation, ended)
    }

    /// The next frame for the reader, and whether it was the last.
    #[inline]
    pub(crate) fn poll_download(
        &self,
        generation: u8,
        ends_call: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(NextFrame, bool), Error>> {
        let mut download = self.0.download.lock();
        if self.is_over() || generation != download.generation {
            return Poll::Ready(Err(self.ended_error()));
        }
        download.touched = true;
        download.nudge_task();
        let frame = match download.ahead.as_mut().and_then(|ahead| ahead.pop()) {
            Some(frame) => frame.map(Some),
            None => match download.poll_source(cx) {
                Poll::Ready(frame) => frame.map_err(|cause| transport::body_error(self, cause)),
                Poll::Pending => {
                    download.reader = Some(cx.waker().clone());
                    drop(download);
                    self.rearm_if_lost();
                    return Poll::Pending;
                }
            },
        };
        // Checked here too, since frames that are always ready could keep the alarm from ringing.
        let now = self.now();
        if let Some(now) = now.filter(|now| download.expires.is_some_and(|at| at <= *now)) {
            drop(download);
            self.expire_if_due(now);
            return Poll::Ready(Err(self.ended_error()));
        }
        download.reader = None;
        download.last_progress = now;
        let frame = frame?;
        let ended = download.body.is_none() && download.ahead.as_ref().is_none_or(|a| a.is_empty());
        drop(download);
        if ended {
            self.received(ends_call, now);
        }
        Poll::Ready(Ok((frame, ended)))
    }

    #[inline]
    pub(super) fn received(&self, consumed: bool, now: Option<Moment>) {
        let mut state = self.0.state.lock();
        if state.response == Stage::Streaming {
            state.response = Stage::Received;
        }
        state.consumed |= consumed;
        self.settle(state, now);
    }

    pub(crate) fn download_size_hint(&self) -> SizeHint {
        let download = self.0.download.lock();
        // A body that will fail must not promise a length.
        if self.is_over() || download.ahead.as_ref().is_some_and(|ahead| ahead.error.is_some()) {
            return SizeHint::new();
        }
        let ahead = download.ahead.as_ref();
        let buffered = ahead.map_or(0, |ahead| ahead.buffered());
        let rest = match &download.body {
            Some(body) => body.size_hint(),
            // An exact length would make a server that forwards this body leave out the trailers.
            None if ahead.is_some_and(|ahead| ahead.trailers.is_some()) => SizeHint::new(),
            None => SizeHint::with_exact(0),
        };
        with_extra(rest, buffered)
    }

    /// Drops the transport's body, if it is of `generation`. Says whether it was.
    pub(super) fn discard_download(&self, generation: Option<u8>) -> bool {
        let mut download = self.0.download.lock();
        if generation.is_some_and(|generation| generation != download.generation) {
            return false;
        }
        download.nudge_task();
        let (body, reader) = (download.body.take(), download.reader.take());
        download.ahead = None;
        drop(download);
        drop(body);
        reader.into_iter().for_each(Waker::wake);
        true
    }

    /// Ends the body in `error`, after whatever was read ahead.
    pub(crate) fn fail_download(&self, error: Error) {
        let kind = error.kind();
        let mut download = self.0.download.lock();
        download.nudge_task();
        download.ahead.get_or_insert_default().error = Some(error);
        let body = download.body.take();
        drop(download);
        self.close_exchange(Ending::Failed(kind));
        drop(body);
    }

    /// Whether a response holds its slot or socket while nobody reads it, and since when if known.
    pub fn unread_since(&self) -> Option<Option<Moment>> {
        // A locked body is being read.
        let download = self.0.download.try_lock()?;
        (download.body.is_some() && download.reader.is_none()).then_some(download.last_progress)
    }

    /// Says what became of the body of a call that has run out of time.
    pub(super) fn explain_body(&self, now: Moment, timeout: Duration) -> Option<String> {
        let download = self.0.download.lock();
        let last_progress = download.last_progress.filter(|_| download.body.is_some())?;
        if !download.touched {
            Some("the response was never read".into())
        } else {
            (now - last_progress < timeout / 2).then(|| {
                "the body was still arriving: for a long stream, use `head_only` with an idle timeout"
                    .into()
            })
        }
    }
}
