//! Forwarding one request.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::header::{CONNECTION, HOST};
use http::{HeaderMap, StatusCode, Uri, Version};
use tower_outbound::{Client, Error};

use crate::config::BaseUrl;

#[derive(Clone)]
pub(crate) struct Proxy {
    client: Client,
    /// Longest prefix first.
    upstreams: Arc<[(String, BaseUrl)]>,
}

impl Proxy {
    pub(crate) fn new(client: Client, upstreams: BTreeMap<String, BaseUrl>) -> Self {
        let normalise = |prefix: String| {
            format!("/{}", prefix.trim().trim_matches('/')).trim_end_matches('/').to_owned()
        };
        let mut upstreams: Vec<_> =
            upstreams.into_iter().map(|(prefix, url)| (normalise(prefix), url)).collect();
        upstreams.sort_by_key(|(prefix, _)| std::cmp::Reverse(prefix.len()));
        Self { client, upstreams: upstreams.into() }
    }

    /// `uri`, with its prefix replaced by that upstream's URL.
    fn target(&self, uri: &Uri) -> Option<Uri> {
        let path = uri.path_and_query()?.as_str();
        self.upstreams.iter().find_map(|(prefix, BaseUrl(base))| {
            let rest = path
                .strip_prefix(prefix)
                .filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']))?;
            format!("{base}{rest}").parse().ok()
        })
    }
}

/// Both bodies stream. The caller's deadline is inherited through the inbound layer.
pub(crate) async fn forward(
    State(proxy): State<Proxy>,
    mut request: Request,
) -> Result<Response, Error> {
    let Some(target) = proxy.target(request.uri()) else {
        return Ok(StatusCode::NOT_FOUND.into_response());
    };
    (*request.uri_mut(), *request.version_mut()) = (target, Version::HTTP_11);
    request.headers_mut().remove(HOST);
    remove_hop_by_hop(request.headers_mut());

    let mut response =
        proxy.client.send(request).await.inspect_err(|error| eprintln!("{error}"))?;
    *response.version_mut() = Version::HTTP_11;
    remove_hop_by_hop(response.headers_mut());
    Ok(response.map(Body::new))
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    const ALWAYS: [&str; 7] = [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "transfer-encoding",
        "upgrade",
    ];
    let values: Vec<_> = headers.get_all(CONNECTION).iter().cloned().collect();
    let named =
        values.iter().filter_map(|value| value.to_str().ok()).flat_map(|value| value.split(','));
    for name in named.map(str::trim).chain(ALWAYS) {
        headers.remove(name);
    }
}
