#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod config;
mod deadline;
mod header;
mod inbound;
mod layer;
mod service;
mod timeout;

pub use deadline::{Deadline, Scoped};
pub use header::DeadlineHeader;
pub use inbound::{InboundDeadline, InboundDeadlineLayer};
pub use layer::DeadlineLayer;
pub use service::{DeadlineService, ResponseFuture};
pub use timeout::Timeout;

tower_outbound_core::reexport_shared_types!();
