//! The response body. It lives in the record, so that an expiry can drop it and a queue can have
//! it read ahead while its reader is elsewhere.

use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, Version};
use http_body::{Frame, SizeHint};

use super::{Call, Ending, Stage, State};
use crate::alarm::set_alarm;
use crate::body::{BoxBody, Fill, with_extra};
use crate::sync::MutexGuard;
use crate::time::Moment;
use crate::{BoxError, Delivery, Error, Phase, ResponseBody, transport};

/// How long the reader has to come for a body before a task is spawned to read it ahead.
const READER_GRACE: Duration = Duration::from_millis(1);

type NextFrame = Option<Frame<Bytes>>;

#[derive(Default)]
pub(super) struct Download {
    body: Option<BoxBody>,
    generation: u8,
    touched: bool,
    expires: Option<Moment>,
    /// When the head or the latest frame reached the reader.
    last_progress: Option<Moment>,
    /// Present while the reader waits.
    pub(super) reader: Option<Waker>,
    ahead: Option<Box<Ahead>>,
}

/// What was read on the reader's behalf.
#[derive(Default)]
struct Ahead {
    first: Bytes,
    /// Copied, since many small slices would each pin one of hyper's read buffers.
    rest: Vec<u8>,
    trailers: Option<HeaderMap>,
    error: Option<Error>,
    total: usize,
    task: Option<Waker>,
}

impl Ahead {
    fn push(&mut self, frame: Frame<Bytes>) {
        match frame.into_data() {
            Ok(data) => {
                self.total += data.len();
                if self.buffered() == 0 {
                    self.first = data;
                } else {
                    self.rest.extend_from_slice(&data);
                }
            }
            Err(frame) => self.trailers = frame.into_trailers().ok(),
        }
    }

    fn pop(&mut self) -> Option<Result<Frame<Bytes>, Error>> {
        if !self.first.is_empty() {
            Some(Ok(Frame::data(mem::take(&mut self.first))))
        } else if !self.rest.is_empty() {
            Some(Ok(Frame::data(mem::take(&mut self.rest).into())))
        } else {
            let trailers = self.trailers.take().map(Frame::trailers).map(Ok);
            trailers.or_else(|| self.error.clone().map(Err))
        }
    }

    fn buffered(&self) -> usize {
        self.first.len() + self.rest.len()
    }

    fn is_empty(&self) -> bool {
        self.buffered() == 0 && self.trailers.is_none() && self.error.is_none()
    }
}

impl Download {
    /// Polls the transport's body, and drops it as soon as it has ended.
    #[inline]
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Result<NextFrame, BoxError>> {
        let Some(body) = &mut self.body else { return Poll::Ready(Ok(None)) };
        let frame = ready!(body.as_mut().poll_frame(cx)).transpose();
        if !matches!(frame, Ok(Some(_))) || body.is_end_stream() {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    /// The transport's body keeps one waker, so the task must put its own back after the reader.
    #[inline]
    fn nudge_task(&mut self) {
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
            let cx = &mut Context::from_waker(Waker::noop());
            if self.fill(self.0.download.lock(), read_ahead, cx).is_pending() {
                self.schedule_reading_ahead(&mut self.0.state.lock());
            }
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
    fn received(&self, consumed: bool, now: Option<Moment>) {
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

    pub(crate) fn buffered(&self) -> usize {
        self.0.download.lock().ahead.as_ref().map_or(0, |ahead| ahead.total)
    }

    /// Reads ahead for the reader itself.
    pub(crate) fn poll_fill(&self, cap: usize, cx: &mut Context<'_>) -> Poll<Fill> {
        let mut download = self.0.download.lock();
        download.nudge_task();
        download.reader = None;
        let fill = self.fill(download, cap, cx);
        if fill.is_pending() {
            let mut download = self.0.download.lock();
            download.reader = Some(cx.waker().clone());
            // The task may have reached the end in between.
            if download.body.is_none() {
                cx.waker().wake_by_ref();
            }
        }
        fill
    }

    /// Moves frames into memory until the body ends, waits, or proves longer than `cap`.
    fn fill(
        &self,
        mut download: MutexGuard<'_, Download>,
        cap: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Fill> {
        if self.is_over() {
            return Poll::Ready(Fill::Failed(self.ended_error()));
        }
        let mut progressed = false;
        let fill = loop {
            let lower = download.body.as_ref().map(|body| body.size_hint().lower());
            let ahead = download.ahead.get_or_insert_default();
            match (&ahead.error, lower) {
                (Some(error), _) => break Poll::Ready(Fill::Failed(error.clone())),
                (None, None) => break Poll::Ready(Fill::Complete),
                (None, Some(lower)) if lower.saturating_add(ahead.total as u64) > cap as u64 => {
                    break Poll::Ready(Fill::Overflow);
                }
                (None, Some(_)) => {}
            }
            let Poll::Ready(frame) = download.poll_source(cx) else { break Poll::Pending };
            progressed = true;
            let ahead = download.ahead.get_or_insert_default();
            match frame {
                Ok(frame) => frame.into_iter().for_each(|frame| ahead.push(frame)),
                Err(cause) => ahead.error = Some(transport::body_error(self, cause)),
            }
        };
        let reader = download.reader.take_if(|_| progressed || fill.is_ready());
        drop(download);
        match &fill {
            Poll::Ready(Fill::Complete) if progressed => self.received(false, None),
            Poll::Ready(Fill::Failed(error)) if progressed => {
                self.close_exchange(Ending::Failed(error.kind()));
            }
            _ => {}
        }
        reader.into_iter().for_each(Waker::wake);
        fill
    }

    /// Has up to `cap` bytes of the response read into memory, because calls wait for its slot.
    pub fn read_ahead(&self, cap: u32) {
        let mut state = self.0.state.lock();
        if self.0.read_ahead.swap(cap, Relaxed) == 0 && state.response == Stage::Streaming {
            self.schedule_reading_ahead(&mut state);
        }
    }

    fn schedule_reading_ahead(&self, state: &mut State) {
        if state.ending.is_none() {
            state.rare().read_ahead_alarm =
                set_alarm(Moment::now() + READER_GRACE, Arc::new(self.clone()));
        }
    }

    pub(super) fn start_reading_ahead_if_due(&self, now: Moment) {
        let mut state = self.0.state.lock();
        let rare = state.rare.as_mut();
        let due = rare.and_then(|rare| rare.read_ahead_alarm.take_if(|alarm| alarm.at() <= now));
        let cap = self.0.read_ahead.load(Relaxed) as usize;
        if due.is_none() || state.response != Stage::Streaming {
            return;
        }
        drop(state);
        let (call, generation) = (self.clone(), self.0.download.lock().generation);
        tokio::spawn(poll_fn(move |cx| {
            let mut download = call.0.download.lock();
            if download.generation != generation || download.body.is_none() {
                return Poll::Ready(());
            }
            download.ahead.get_or_insert_default().task = Some(cx.waker().clone());
            call.fill(download, cap, cx).map(drop)
        }));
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
