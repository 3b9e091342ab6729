#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod config;
mod deadline;
mod enforce;
mod header;
mod inbound;
mod layer;
mod policy;
mod timeout;

pub use deadline::{Deadline, Scoped};
pub use header::DeadlineHeader;
pub use inbound::{InboundDeadline, InboundDeadlineLayer};
pub use layer::DeadlineLayer;
pub use policy::{DeadlineService, ResponseFuture};
pub use timeout::Timeout;

#[doc(no_inline)]
pub use shared::*;
#[doc(inline)]
pub use tower_outbound_connect::shared;
