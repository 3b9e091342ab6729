use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, mem};

use bytes::Bytes;
use castaway::cast;
use http_body::{Body, Frame, SizeHint};

use super::erased::HttpBody;
use super::source::{Source, WrongLength};
use crate::attempt::Attempt;
use crate::call::{Call, Interest, Locked};
use crate::error::{BoxError, Error};
use crate::phase::{ErrorKind, Phase};
use crate::route::Route;
use crate::time::Moment;
use crate::watch::Adapter;

/// Larger frames go out in slices, whose ends show how far the upload has got.
const SLICE: usize = 1 << 20;
/// The slice while a guard follows the progress, so that a slow link does not look stalled.
const FOLLOWED_SLICE: usize = 32 << 10;

/// The request body that every layer hands to its inner service, whatever body it was given.
///
/// It carries the call from layer to layer and tells when the upload has ended. Data, trailers and
/// size hints pass through. It is `Send`, `Sync` and `Unpin`, and empty by default.
#[derive(Default)]
pub struct RequestBody {
    source: Source,
    /// As the next service sees it.
    pub(crate) attempt: Option<Attempt>,
    pub(crate) adapter: Option<&'static Adapter>,
    /// It has gone to the transport.
    pub(crate) is_sent: bool,
    /// Its attempt waits to hear of its end.
    pub(crate) is_awaited: bool,
    #[cfg(feature = "tonic")]
    pub(crate) is_tonics: bool,
}

impl RequestBody {
    /// Wraps any body. Wrapping a `RequestBody` returns it as it is.
    #[inline]
    pub fn new(body: impl HttpBody) -> Self {
        cast!(body, RequestBody).unwrap_or_else(Self::wrap)
    }

    #[inline]
    pub(crate) fn wrap(body: impl HttpBody) -> Self {
        let mut wrapped = Self::default();
        #[cfg(feature = "tonic")]
        {
            wrapped.is_tonics = cast!(&body, &tonic::body::Body).is_ok();
        }
        wrapped.source = Source::new(body);
        wrapped
    }

    /// The call that it belongs to, once it has passed a layer.
    #[inline]
    pub fn call(&self) -> Option<&Call> {
        self.attempt.as_deref()
    }

    /// The attempt that it belongs to, for a transport to report on.
    #[inline]
    pub fn attempt(&self) -> Option<&Attempt> {
        self.attempt.as_ref()
    }

    /// The adapter that the layers so far have chosen.
    #[inline]
    pub fn adapter(&self) -> Option<&'static Adapter> {
        self.adapter
    }

    /// All that is left of it, if that is in memory, as it is for a `String` or a `Full<Bytes>`.
    #[inline]
    pub fn as_bytes(&self) -> Option<&Bytes> {
        self.source.is_in_memory().then_some(&self.source.data)
    }

    /// Takes out the content, for a layer that reads or wraps it. Put the result back with
    /// [`set_content`](Self::set_content): a new body would be a new call to the layers below.
    pub fn take_content(&mut self) -> Self {
        let mut content = Self::default();
        content.source = mem::take(&mut self.source);
        content
    }

    /// Replaces the content, and keeps the link to the call.
    pub fn set_content(&mut self, content: impl HttpBody) {
        self.source = match cast!(content, RequestBody) {
            Ok(mut ours) if ours.attempt.is_none() => mem::take(&mut ours.source),
            Ok(linked) => Source::new(linked),
            Err(other) => Source::new(other),
        };
    }

    pub(crate) fn promise_length(&mut self, length: u64) -> bool {
        self.source.promise(length)
    }

    #[cold]
    fn fail(&mut self, cause: BoxError) -> Error {
        self.source.fail();
        let own = match &self.attempt {
            Some(attempt) => attempt.error(ErrorKind::RequestBody),
            None => Error::unsent(ErrorKind::RequestBody, Route::named("(no host)"), Phase::Upload),
        };
        let error = match cause.downcast::<Error>() {
            Ok(ours) if ours.kind() == ErrorKind::RequestBody => {
                ours.with_route(own.route().clone())
            }
            Ok(other_call) => own.with_cause(*other_call),
            Err(foreign) if foreign.is::<WrongLength>() => own.with_note(foreign.to_string()),
            Err(foreign) => own.with_cause(foreign),
        };
        if let Some(attempt) = &self.attempt {
            attempt.lock()[attempt.at].upload.error.get_or_insert_with(|| error.clone());
        }
        error
    }

    /// Tells the attempt what a poll gave. `false` if the attempt is over.
    fn report(&mut self, data: Poll<Option<&mut Bytes>>, cx: &Context<'_>) -> bool {
        let Some(attempt) = self.attempt.as_ref().filter(|_| self.is_awaited) else { return true };
        let (mut state, now) = (attempt.lock(), Moment::now());
        let is_followed = state.interest.includes(Interest::PROGRESS);
        let own = &mut state[attempt.at];
        if own.ending.is_some() {
            return false;
        }
        // A transport that asks for the body has a connection.
        if !mem::replace(&mut own.upload.polled, true) && own.upload.tracked {
            own.enter_exchange();
        }
        let upload = &mut own.upload;
        upload.waker = data.is_pending().then(|| cx.waker().clone());
        if upload.frames_held == 0 {
            upload.progress_at = Some(now);
        }
        if let Poll::Ready(Some(data)) = data {
            if upload.tracked && !data.is_empty() {
                let slice = if is_followed { FOLLOWED_SLICE } else { SLICE };
                if data.len() > slice {
                    self.source.data = data.split_off(slice);
                }
                upload.frames_held += 1;
                *data = Bytes::from_owner(HeldFrame(mem::take(data), attempt.clone()));
            } else {
                upload.sent += data.len() as u64;
            }
        }
        // A transport that is tracked may have yet to queue the end, and drops the body after that.
        if !upload.tracked && self.source.is_end() {
            (upload.open, self.is_awaited) = (false, false);
        }
        upload_moved(attempt, state, now);
        true
    }
}

/// Data that the transport has taken and not yet written.
struct HeldFrame(Bytes, Attempt);

impl AsRef<[u8]> for HeldFrame {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for HeldFrame {
    fn drop(&mut self) {
        let Self(data, attempt) = self;
        let (mut state, now) = (attempt.lock(), Moment::now());
        let own = &mut state[attempt.at];
        own.upload.frames_held -= 1;
        if own.ending.is_none() {
            own.upload.sent += data.len() as u64;
            own.upload.progress_at = Some(now);
            upload_moved(attempt, state, now);
        }
    }
}

fn upload_moved(attempt: &Attempt, mut state: Locked<'_>, now: Moment) {
    let own = &mut state[attempt.at];
    if own.ending.is_none() && !own.upload.is_on_its_way() {
        own.upload.ended_at = Some(now);
        if own.phase == Phase::Upload && own.upload.polled && own.upload.error.is_none() {
            own.enter(Phase::Head, || now);
        }
        if let Some(completion) = state.completion(attempt.at) {
            return attempt.end(state, completion, None, now);
        }
    }
    attempt.progressed(state);
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        if this.source.is_end() {
            return Poll::Ready(None);
        }
        let mut polled = match this.source.poll_frame(cx) {
            Poll::Ready(Some(Err(cause))) => {
                let error = this.fail(cause);
                this.report(Poll::Ready(None), cx);
                return Poll::Ready(Some(Err(error)));
            }
            polled => polled.map(|frame| frame.and_then(Result::ok)),
        };
        let data = match &mut polled {
            Poll::Ready(frame) => Poll::Ready(frame.as_mut().and_then(Frame::data_mut)),
            Poll::Pending => Poll::Pending,
        };
        if !this.report(data, cx) {
            return Poll::Ready(Some(Err(this.fail("the upload was abandoned".into()))));
        }
        polled.map(|frame| frame.map(Ok))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.source.is_end()
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        self.source.size_hint()
    }
}

impl Drop for RequestBody {
    #[inline]
    fn drop(&mut self) {
        if let (Some(attempt), true) = (&self.attempt, self.is_awaited) {
            let mut state = attempt.lock();
            state[attempt.at].upload.open = false;
            upload_moved(attempt, state, Moment::now());
        }
    }
}

impl From<Bytes> for RequestBody {
    fn from(data: Bytes) -> Self {
        let mut body = Self::default();
        body.source.data = data;
        body
    }
}

impl fmt::Debug for RequestBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBody").finish_non_exhaustive()
    }
}
