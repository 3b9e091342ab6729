//! A copy of a request's head that is quick to make, since it is rarely used.
//!
//! Cloning a head allocates twice, and once more for each value that owns its bytes. This packs the
//! bytes into one buffer, and leaves the allocating to the retry.

use http::uri::{self, Authority, PathAndQuery};
use http::{Extensions, HeaderName, HeaderValue, Method, Request, Uri, Version};

/// A guess at the packed length of a method and URI, and of a header.
const LINE_BYTES: usize = 96;
const HEADER_BYTES: usize = 40;

/// Each field begins with a word: twice its length, plus one if it is sensitive.
type Word = u32;

pub(super) struct Head {
    packed: Vec<u8>,
    names: u16,
    version: Version,
    extensions: Extensions,
}

/// `None` if the field is too long for its word.
#[inline]
fn pack(packed: &mut Vec<u8>, field: &[u8], sensitive: bool) -> Option<()> {
    let word = Word::try_from(field.len() * 2 + usize::from(sensitive)).ok()?;
    packed.extend_from_slice(&word.to_ne_bytes());
    packed.extend_from_slice(field);
    Some(())
}

fn unpack<'a>(packed: &mut &'a [u8]) -> Option<(&'a [u8], bool)> {
    let (word, rest) = packed.split_first_chunk()?;
    let word = Word::from_ne_bytes(*word);
    let (field, rest) = rest.split_at_checked(word as usize / 2)?;
    *packed = rest;
    Some((field, word % 2 == 1))
}

/// The next part of a URI, which is empty if the URI has none.
fn unpack_part<'a, T: TryFrom<&'a [u8]>>(packed: &mut &'a [u8]) -> Option<Option<T>> {
    let (part, _) = unpack(packed)?;
    (!part.is_empty()).then(|| T::try_from(part)).transpose().ok()
}

impl Head {
    #[inline]
    pub(super) fn of<B>(request: &Request<B>) -> Option<Self> {
        let (uri, headers) = (request.uri(), request.headers());
        let mut packed = Vec::with_capacity(LINE_BYTES + HEADER_BYTES * headers.len());
        for field in [
            request.method().as_str(),
            uri.scheme_str().unwrap_or_default(),
            uri.authority().map_or("", Authority::as_str),
            uri.path_and_query().map_or("", PathAndQuery::as_str),
        ] {
            pack(&mut packed, field.as_bytes(), false)?;
        }
        for (name, value) in headers {
            pack(&mut packed, name.as_str().as_bytes(), false)?;
            pack(&mut packed, value.as_bytes(), value.is_sensitive())?;
        }
        Some(Self {
            packed,
            names: headers.keys_len() as u16,
            version: request.version(),
            extensions: request.extensions().clone(),
        })
    }

    /// `None` only if the original was built around `http`'s own checks.
    pub(super) fn to_request(&self) -> Option<Request<()>> {
        let (packed, mut request) = (&mut &self.packed[..], Request::new(()));
        *request.method_mut() = Method::from_bytes(unpack(packed)?.0).ok()?;
        let mut uri = uri::Parts::default();
        uri.scheme = unpack_part(packed)?;
        uri.authority = unpack_part(packed)?;
        uri.path_and_query = unpack_part(packed)?;
        *request.uri_mut() = Uri::from_parts(uri).ok()?;
        _ = request.headers_mut().try_reserve(self.names.into());
        while let Some((name, _)) = unpack(packed) {
            let (value, sensitive) = unpack(packed)?;
            let mut value = HeaderValue::from_bytes(value).ok()?;
            value.set_sensitive(sensitive);
            request.headers_mut().try_append(HeaderName::from_lowercase(name).ok()?, value).ok()?;
        }
        *request.version_mut() = self.version;
        *request.extensions_mut() = self.extensions.clone();
        Some(request)
    }
}
