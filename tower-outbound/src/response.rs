use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use http::header::CONTENT_TYPE;
use serde::de::DeserializeOwned;
use serde_json::error::Category;
use tower_outbound_core::{Error, ErrorKind, ResponseBody};

/// The response to a [`RequestBuilder`](crate::RequestBuilder). It dereferences to an
/// [`http::Response`], for its status and headers.
///
/// `bytes`, `text` and `json` fail as `ResponseTooLarge` past the client's
/// [`max_response_size`](crate::ClientBuilder::max_response_size).
#[derive(Debug)]
pub struct Response {
    pub(crate) inner: http::Response<ResponseBody>,
    pub(crate) max_size: usize,
}

impl Response {
    /// Fails as [`ErrorKind::Status`] if the status is 400 or more.
    pub fn error_for_status(self) -> Result<Self, Error> {
        if self.status().as_u16() < 400 {
            Ok(self)
        } else {
            Err(self.body().handle().error(ErrorKind::Status))
        }
    }

    /// With another cap on the body, in bytes.
    #[must_use]
    pub fn max_size(self, max_size: usize) -> Self {
        Self { max_size, ..self }
    }

    /// The whole body.
    pub async fn bytes(self) -> Result<Bytes, Error> {
        self.inner.into_body().bytes(self.max_size).await
    }

    /// The whole body, decoded by the charset in its `Content-Type`, or else as UTF-8. Bytes that
    /// mean nothing there become U+FFFD.
    pub async fn text(self) -> Result<String, Error> {
        let mime = self
            .headers()
            .get(CONTENT_TYPE)
            .and_then(|it| it.to_str().ok()?.parse::<mime::Mime>().ok());
        let encoding = mime
            .and_then(|it| Encoding::for_label(it.get_param(mime::CHARSET)?.as_str().as_bytes()));
        Ok(encoding.unwrap_or(UTF_8).decode(&self.bytes().await?).0.into_owned())
    }

    /// The whole body, as JSON. If that is no `T`, it fails as [`ErrorKind::Decode`].
    pub async fn json<T: DeserializeOwned>(self) -> Result<T, Error> {
        let call = self.body().handle();
        let bytes = self.bytes().await?;
        // serde's own message may quote the body, which errors never hold.
        serde_json::from_slice(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&bytes)).map_err(
            |error| {
                let problem = match error.classify() {
                    Category::Data => {
                        format!("the JSON does not fit `{}`", std::any::type_name::<T>())
                    }
                    Category::Eof => "the JSON ends early".into(),
                    Category::Syntax | Category::Io => "it is not JSON".into(),
                };
                call.error(ErrorKind::Decode).with_note(format!(
                    "{problem} at line {} column {}",
                    error.line(),
                    error.column()
                ))
            },
        )
    }

    /// The body, to be read as a stream.
    pub fn into_body(self) -> ResponseBody {
        self.inner.into_body()
    }

    /// The plain response.
    pub fn into_inner(self) -> http::Response<ResponseBody> {
        self.inner
    }
}

impl Deref for Response {
    type Target = http::Response<ResponseBody>;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl DerefMut for Response {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.inner
    }
}
