#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod assemble;
mod builder;
mod by_lane;
mod client;
mod defaults;
mod either;
mod extras;
mod layer;
mod proxy;
mod request;
#[cfg(feature = "reqwest")]
mod reqwest;
mod response;
#[cfg(feature = "serde")]
mod settings;
mod shared_service;
mod tcp;
#[cfg(feature = "rustls-no-provider")]
mod tls;

pub use builder::ClientBuilder;
pub use client::{Client, ResponseFuture};
pub use extras::BoxService;
#[cfg(feature = "tonic")]
pub use layer::OutboundChannel;
pub use layer::{Outbound, OutboundLayer};
pub use request::RequestBuilder;
#[cfg(feature = "reqwest-middleware")]
pub use reqwest::ReqwestMiddleware;
#[cfg(feature = "reqwest")]
pub use reqwest::{BuildReqwestError, ReqwestBuilder, ReqwestClient};
pub use response::Response;
#[cfg(feature = "serde")]
pub use settings::Settings;
pub use tcp::TcpKeepalive;
pub use tower_deadline as deadline;
pub use tower_deadline::{Deadline, InboundDeadlineLayer, Timeout};
pub use tower_idempotent_retry as retry;
pub use tower_idempotent_retry::{BodyFactory, Idempotency};
pub use tower_outbound_pool as pool;
pub use tower_pool_metrics as metrics;
pub use tower_route_breaker as breaker;
pub use tower_route_limit as limit;
pub use tower_route_rate as rate;

#[doc(no_inline)]
pub use shared::*;
#[doc(inline)]
pub use tower_outbound_connect::shared;
