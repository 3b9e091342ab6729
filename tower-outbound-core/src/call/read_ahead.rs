//! Reading a response into memory, so that its slot and socket come free before its reader comes.

use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;

use super::{Call, Download, Ending, Stage, State};
use crate::alarm::set_alarm;
use crate::body::Fill;
use crate::sync::MutexGuard;
use crate::time::Moment;
use crate::{Error, transport};

/// How long the reader has to come for a body before a task is spawned to read it ahead.
const READER_GRACE: Duration = Duration::from_millis(1);

/// What was read on the reader's behalf.
#[derive(Default)]
pub(super) struct Ahead {
    first: Bytes,
    /// Copied, since many small slices would each pin one of hyper's read buffers.
    rest: Vec<u8>,
    pub(super) trailers: Option<HeaderMap>,
    pub(super) error: Option<Error>,
    total: usize,
    pub(super) task: Option<Waker>,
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

    pub(super) fn pop(&mut self) -> Option<Result<Frame<Bytes>, Error>> {
        if !self.first.is_empty() {
            Some(Ok(Frame::data(mem::take(&mut self.first))))
        } else if !self.rest.is_empty() {
            Some(Ok(Frame::data(mem::take(&mut self.rest).into())))
        } else {
            let trailers = self.trailers.take().map(Frame::trailers).map(Ok);
            trailers.or_else(|| self.error.clone().map(Err))
        }
    }

    pub(super) fn buffered(&self) -> usize {
        self.first.len() + self.rest.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.buffered() == 0 && self.trailers.is_none() && self.error.is_none()
    }
}

impl Call {
    pub(crate) fn buffered(&self) -> usize {
        self.0.download.lock().ahead.as_ref().map_or(0, |ahead| ahead.total)
    }

    /// Reads ahead at once what has arrived with the head, and the rest unless the reader comes.
    pub(super) fn begin_reading_ahead(&self, cap: usize) {
        let cx = &mut Context::from_waker(Waker::noop());
        if self.fill(self.0.download.lock(), cap, cx).is_pending() {
            self.schedule_reading_ahead(&mut self.0.state.lock());
        }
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
}
