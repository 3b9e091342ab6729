use std::time::Duration;

use http::{HeaderName, StatusCode};

use crate::budget::RetryBudget;
use crate::classifier::Classifier;
use crate::hedge::Hedge;

/// The settings of one route.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) attempts: u32,
    /// The first and the largest bound, if they were set.
    pub(crate) backoff: Option<(Duration, Duration)>,
    pub(crate) outlast: Option<Duration>,
    pub(crate) max_retry_after: Duration,
    pub(crate) statuses: Vec<StatusCode>,
    pub(crate) classifier: Option<Classifier>,
    pub(crate) key_headers: Vec<HeaderName>,
    pub(crate) generate_keys: bool,
    pub(crate) quote_keys: bool,
    pub(crate) grpc_methods: Vec<String>,
    pub(crate) strict: bool,
    pub(crate) replay_buffer: usize,
    pub(crate) response_buffer: usize,
    pub(crate) drain: (usize, Duration),
    pub(crate) budget: RetryBudget,
    pub(crate) hedge: Option<Hedge>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            attempts: 3,
            backoff: None,
            outlast: None,
            max_retry_after: Duration::from_secs(30),
            statuses: vec![
                StatusCode::REQUEST_TIMEOUT,
                StatusCode::TOO_MANY_REQUESTS,
                StatusCode::BAD_GATEWAY,
                StatusCode::SERVICE_UNAVAILABLE,
                StatusCode::GATEWAY_TIMEOUT,
            ],
            classifier: None,
            key_headers: ["idempotency-key", "x-idempotency-key"]
                .map(HeaderName::from_static)
                .into(),
            generate_keys: false,
            quote_keys: false,
            grpc_methods: Vec::new(),
            strict: false,
            replay_buffer: 256 * 1024,
            response_buffer: 0,
            drain: (64 * 1024, Duration::from_millis(50)),
            budget: RetryBudget::default(),
            hedge: None,
        }
    }
}

impl Config {
    /// The first and the largest bound of the backoff.
    pub(crate) fn backoff(&self) -> (Duration, Duration) {
        self.backoff.unwrap_or((Duration::from_millis(50), Duration::from_secs(2)))
    }

    pub(crate) fn outlast(&self) -> Duration {
        let default = if self.backoff.is_some() { 0 } else { 600 };
        self.outlast.unwrap_or(Duration::from_millis(default))
    }
}
