//! The body types that travel between the layers.

mod erased;
mod reading;
mod request;
mod response;
mod source;

pub use erased::HttpBody;
pub(crate) use erased::erase;
pub(crate) use reading::grpc_status;
pub use request::RequestBody;
pub use response::ResponseBody;
