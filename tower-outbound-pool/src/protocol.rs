//! The settings of hyper's connections.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::client::conn::{http1, http2};
use hyper::rt::{Executor, Timer};
use hyper_util::rt::TokioTimer;
use tower_outbound_core::internal::Mutex;

/// gRPC servers by default close a connection that pings more often than every five minutes.
const PING_INTERVAL: Duration = Duration::from_secs(5 * 60 + 5);

const STREAM_WINDOW: u32 = 2 << 20;
const LARGEST_WINDOW: u32 = (1 << 31) - 1;

/// Collects the tasks of an HTTP/2 connection, which its own task then runs.
#[derive(Clone, Default)]
pub(crate) struct Subtasks(pub(crate) Arc<Mutex<Vec<BoxFuture<'static, ()>>>>);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Subtasks {
    fn execute(&self, task: F) {
        self.0.lock().push(Box::pin(task));
    }
}

type Http2Setting = Arc<dyn Fn(&mut http2::Builder<Subtasks>) + Send + Sync>;

/// Settings for HTTP/1.1 and HTTP/2. Each method means what its namesake on hyper-util's
/// [`legacy::Builder`](hyper_util::client::legacy::Builder) means.
///
/// Three defaults differ. No stream is opened before the server has stated its limit. The window of
/// an HTTP/2 connection covers those of all its streams. A busy one is pinged every 305 s.
#[derive(Clone)]
pub struct HyperBuilder {
    pub(crate) http1: http1::Builder,
    http2: Vec<Http2Setting>,
    pub(crate) is_http2_only: bool,
    pub(crate) sets_host: bool,
    pub(crate) resends_canceled: bool,
    pub(crate) idle_timeout: Option<Option<Duration>>,
    pub(crate) max_idle: usize,
    stream_window: u32,
    has_own_connection_window: bool,
}

macro_rules! http1_settings {
    ($($name:ident($type:ty) => $target:ident;)*) => {$(
        #[doc = concat!("See [`http1::Builder::", stringify!($target), "`].")]
        pub fn $name(&mut self, value: $type) -> &mut Self {
            self.http1.$target(value.into());
            self
        }
    )*};
}

macro_rules! http2_settings {
    ($($name:ident($type:ty as $stored:ty) => $target:ident;)*) => {$(
        #[doc = concat!("See [`http2::Builder::", stringify!($target), "`].")]
        pub fn $name(&mut self, value: $type) -> &mut Self {
            let value: $stored = value.into();
            self.with_http2(move |it| _ = it.$target(value))
        }
    )*};
}

impl HyperBuilder {
    http1_settings! {
        http1_read_buf_exact_size(usize) => read_buf_exact_size;
        http1_max_buf_size(usize) => max_buf_size;
        http1_allow_spaces_after_header_name_in_responses(bool) => allow_spaces_after_header_name_in_responses;
        http1_allow_obsolete_multiline_headers_in_responses(bool) => allow_obsolete_multiline_headers_in_responses;
        http1_ignore_invalid_headers_in_responses(bool) => ignore_invalid_headers_in_responses;
        http1_writev(bool) => writev;
        http1_title_case_headers(bool) => title_case_headers;
        http1_preserve_header_case(bool) => preserve_header_case;
        http1_max_headers(usize) => max_headers;
        http09_responses(bool) => http09_responses;
    }

    http2_settings! {
        http2_max_pending_accept_reset_streams(impl Into<Option<usize>> as Option<usize>) => max_pending_accept_reset_streams;
        http2_initial_max_send_streams(impl Into<Option<usize>> as Option<usize>) => initial_max_send_streams;
        http2_max_frame_size(impl Into<Option<u32>> as Option<u32>) => max_frame_size;
        http2_max_header_list_size(u32 as u32) => max_header_list_size;
        http2_header_table_size(impl Into<Option<u32>> as Option<u32>) => header_table_size;
        http2_keep_alive_interval(impl Into<Option<Duration>> as Option<Duration>) => keep_alive_interval;
        http2_keep_alive_timeout(Duration as Duration) => keep_alive_timeout;
        http2_keep_alive_while_idle(bool as bool) => keep_alive_while_idle;
        http2_max_concurrent_reset_streams(usize as usize) => max_concurrent_reset_streams;
        http2_max_local_error_reset_streams(impl Into<Option<usize>> as Option<usize>) => max_local_error_reset_streams;
        http2_max_concurrent_streams(impl Into<Option<u32>> as Option<u32>) => max_concurrent_streams;
        http2_max_send_buf_size(usize as usize) => max_send_buf_size;
        http2_adaptive_window(bool as bool) => adaptive_window;
    }

    fn with_http2(
        &mut self,
        set: impl Fn(&mut http2::Builder<Subtasks>) + Send + Sync + 'static,
    ) -> &mut Self {
        // So that hyper refuses a bad value here, and not in a connection's task.
        set(&mut http2::Builder::new(Subtasks::default()));
        self.http2.push(Arc::new(set));
        self
    }

    /// Speaks only HTTP/2, by prior knowledge where TLS does not negotiate it.
    pub fn http2_only(&mut self, only: bool) -> &mut Self {
        self.is_http2_only = only;
        self
    }

    /// How much of a response may lie unread in memory. The default is 2 MiB.
    pub fn http2_initial_stream_window_size(&mut self, size: impl Into<Option<u32>>) -> &mut Self {
        let Some(size) = size.into() else { return self };
        self.stream_window = size;
        self.with_http2(move |it| _ = it.initial_stream_window_size(size))
    }

    /// The same for all responses of a connection. Unread ones that fill it stall the others.
    pub fn http2_initial_connection_window_size(
        &mut self,
        size: impl Into<Option<u32>>,
    ) -> &mut Self {
        let Some(size) = size.into() else { return self };
        self.has_own_connection_window = true;
        self.with_http2(move |it| _ = it.initial_connection_window_size(size))
    }

    /// How long a socket may lie idle. The default is 50 s. A connector layer's shorter time holds.
    pub fn pool_idle_timeout(&mut self, timeout: impl Into<Option<Duration>>) -> &mut Self {
        self.idle_timeout = Some(timeout.into());
        self
    }

    /// How many idle sockets an address may have. With 0, no connection is used twice.
    pub fn pool_max_idle_per_host(&mut self, sockets: usize) -> &mut Self {
        self.max_idle = sockets;
        self
    }

    /// Whether a request that a used connection hands back unsent takes another. The default is yes.
    pub fn retry_canceled_requests(&mut self, retry: bool) -> &mut Self {
        self.resends_canceled = retry;
        self
    }

    /// Whether a missing `Host` header is filled in from the URI. The default is yes.
    pub fn set_host(&mut self, set: bool) -> &mut Self {
        self.sets_host = set;
        self
    }

    /// The timer for HTTP/2 pings. The default is tokio's.
    pub fn timer<M: Timer + Send + Sync + 'static>(&mut self, timer: M) -> &mut Self {
        let timer = SharedTimer(Arc::new(timer));
        self.with_http2(move |it| _ = it.timer(timer.clone()))
    }

    /// Idle sockets need no timer to be closed: their own tasks use tokio's.
    pub fn pool_timer<M: Timer>(&mut self, _timer: M) -> &mut Self {
        self
    }

    pub(crate) fn http2(&self, subtasks: Subtasks) -> http2::Builder<Subtasks> {
        let mut builder = http2::Builder::new(subtasks);
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .initial_max_send_streams(0);
        builder
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(LARGEST_WINDOW);
        self.http2.iter().for_each(|set| set(&mut builder));
        builder
    }

    /// How many streams a connection may have: those that its window covers, or one if it is not reused.
    pub(crate) fn most_streams(&self) -> usize {
        if self.max_idle == 0 {
            return 1;
        }
        let window = if self.has_own_connection_window { 1 } else { self.stream_window.max(1) };
        (LARGEST_WINDOW / window).max(1) as usize
    }
}

#[derive(Clone)]
struct SharedTimer(Arc<dyn Timer + Send + Sync>);

impl Timer for SharedTimer {
    fn sleep(&self, duration: Duration) -> std::pin::Pin<Box<dyn hyper::rt::Sleep>> {
        self.0.sleep(duration)
    }

    fn sleep_until(
        &self,
        deadline: std::time::Instant,
    ) -> std::pin::Pin<Box<dyn hyper::rt::Sleep>> {
        self.0.sleep_until(deadline)
    }

    fn now(&self) -> std::time::Instant {
        self.0.now()
    }
}

impl Default for HyperBuilder {
    fn default() -> Self {
        Self {
            http1: http1::Builder::new(),
            http2: Vec::new(),
            is_http2_only: false,
            sets_host: true,
            resends_canceled: true,
            idle_timeout: None,
            max_idle: usize::MAX,
            stream_window: STREAM_WINDOW,
            has_own_connection_window: false,
        }
    }
}

impl fmt::Debug for HyperBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HyperBuilder")
            .field("http2_only", &self.is_http2_only)
            .finish_non_exhaustive()
    }
}
