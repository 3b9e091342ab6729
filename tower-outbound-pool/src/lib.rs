#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each module uses only those in the groups above its own.
mod health;
mod outage;
mod protocol;
mod request;
mod source;

mod config;
mod connection;

mod capture;
mod replicas;

mod origin;

mod exchange;

mod builder;
mod pool;

pub use builder::PoolBuilder;
pub use capture::{CaptureConnection, CapturedConnection, capture_connection};
#[doc(hidden)]
pub use pool::Transport;
pub use pool::{Pool, ResponseFuture};
pub use protocol::HyperBuilder;
pub use tower_outbound_connect::DialAddress;

#[doc(no_inline)]
pub use shared::*;
#[doc(inline)]
pub use tower_outbound_connect::shared;
