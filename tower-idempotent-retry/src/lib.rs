#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod attempts;
mod budget;
mod classifier;
mod classify;
mod config;
mod decide;
mod eligibility;
mod hedge;
mod layer;
mod race;
mod replay;
mod routes;
mod service;

pub use budget::RetryBudget;
pub use classifier::{Outcome, Verdict};
pub use eligibility::Idempotency;
pub use hedge::Hedge;
pub use layer::IdempotentRetryLayer;
pub use replay::BodyFactory;
pub use service::{IdempotentRetry, ResponseFuture};

#[doc(no_inline)]
pub use shared::*;
#[doc(inline)]
pub use tower_outbound_connect::shared;
