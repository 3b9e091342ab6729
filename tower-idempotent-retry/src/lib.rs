#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod attempts;
mod budget;
mod classify;
mod config;
mod decide;
mod eligibility;
mod first;
mod hedge;
mod layer;
mod pushback;
mod replay;
mod routes;
mod service;

pub use budget::RetryBudget;
pub use classify::{Outcome, Verdict};
pub use eligibility::Idempotency;
pub use hedge::Hedge;
pub use layer::IdempotentRetryLayer;
pub use replay::BodyFactory;
pub use service::{IdempotentRetry, ResponseFuture};

tower_outbound_core::reexport_shared_types!();
