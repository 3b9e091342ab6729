use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Parser;
use http::{HeaderName, HeaderValue, Method, Uri};

/// Sends calls to a URL, and shows where the time went.
///
/// Exits with 1 if any call got no complete response, and with 2 for a bad argument.
#[derive(Parser)]
#[command(name = "probe")]
pub(crate) struct Args {
    /// An http or https URL.
    #[arg(value_parser = url)]
    pub(crate) url: Uri,
    /// How many calls to make.
    #[arg(short = 'n', long, default_value = "10")]
    pub(crate) count: NonZeroUsize,
    /// How many callers make them.
    #[arg(short, long, default_value = "1")]
    pub(crate) concurrency: NonZeroUsize,
    /// The limit on calls and sockets.
    #[arg(short, long, default_value = "100")]
    pub(crate) limit: NonZeroUsize,
    /// The deadline of each call, such as 250ms or 5s.
    #[arg(short, long, default_value = "10s", value_parser = humantime::parse_duration)]
    pub(crate) deadline: Duration,
    /// The request method.
    #[arg(short = 'X', long, default_value = "GET", value_parser = method)]
    pub(crate) method: Method,
    /// A request header, as 'Name: value'. May be repeated.
    #[arg(short = 'H', long = "header", value_name = "HEADER", value_parser = header)]
    pub(crate) headers: Vec<(HeaderName, HeaderValue)>,
    /// Prints one JSON object in place of the text.
    #[arg(long)]
    pub(crate) json: bool,
}

fn url(text: &str) -> Result<Uri, String> {
    let uri = text.trim().parse::<Uri>().map_err(|error| error.to_string())?;
    match uri.scheme_str() {
        Some("http" | "https") => Ok(uri),
        _ => Err("it must start with http:// or https://".into()),
    }
}

fn method(text: &str) -> Result<Method, http::method::InvalidMethod> {
    text.trim().to_ascii_uppercase().parse()
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), tower_outbound::BoxError> {
    let (name, value) = text.split_once(':').ok_or("expected 'Name: value'")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}
