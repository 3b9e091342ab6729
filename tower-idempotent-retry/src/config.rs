use std::time::Duration;

use http::{HeaderName, StatusCode};

use crate::classify::Classifier;
use crate::{Hedge, RetryBudget};

/// The settings of one route.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) attempts: u32,
    pub(crate) first_backoff: Duration,
    pub(crate) max_backoff: Duration,
    pub(crate) max_retry_after: Duration,
    pub(crate) statuses: Vec<StatusCode>,
    pub(crate) classifier: Option<Classifier>,
    pub(crate) key_headers: Vec<HeaderName>,
    pub(crate) generate_keys: bool,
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
            first_backoff: Duration::from_millis(50),
            max_backoff: Duration::from_secs(2),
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
