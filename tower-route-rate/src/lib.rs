#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod adaptive;
mod config;
mod layer;
mod pace;
mod policy;
mod queue;

pub use layer::RouteRateLayer;
pub use policy::{ResponseFuture, RouteRateService};

#[doc(no_inline)]
pub use shared::*;
#[doc(inline)]
pub use tower_outbound_connect::shared;
