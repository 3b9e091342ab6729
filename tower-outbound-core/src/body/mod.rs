//! The body types that travel between the layers.

mod adapt;
mod erased;
mod request;
mod response;

pub use adapt::{AdaptBody, AdaptBodyLayer};
pub(crate) use erased::{BoxBody, erase_download, with_extra};
pub use request::RequestBody;
pub use response::{Fill, ResponseBody};
