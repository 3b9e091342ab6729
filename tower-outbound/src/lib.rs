#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod builder;
mod client;
mod connector;
mod layer;
#[cfg(feature = "reqwest")]
mod reqwest;
#[cfg(feature = "serde")]
mod settings;
mod shared_stack;

pub use builder::ClientBuilder;
pub use client::{Client, ResponseFuture};
pub use connector::TcpKeepalive;
#[cfg(feature = "tonic")]
pub use layer::OutboundChannel;
pub use layer::{Outbound, OutboundLayer};
#[cfg(feature = "reqwest")]
pub use reqwest::{BuildReqwestError, ReqwestBuilder, ReqwestClient};
#[cfg(feature = "serde")]
pub use settings::Settings;
pub use tower_deadline as deadline;
pub use tower_deadline::{Deadline, InboundDeadlineLayer, Timeout};
pub use tower_idempotent_retry as retry;
pub use tower_idempotent_retry::{BodyFactory, Idempotency};
pub use tower_outbound_pool as pool;
pub use tower_pool_metrics as metrics;
pub use tower_route_limit as limit;

#[doc(no_inline)]
pub use shared::*;
#[doc(inline)]
pub use tower_outbound_connect::shared;
