//! A generated tonic client, over our `Client` and over a `Channel`.

use std::time::Duration;

use testkit::grpc::{Echo, EchoClient, note};
use tonic::transport::Channel;
use tower_outbound::{Client, OutboundLayer, Timeout};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url =
        Echo::new(
            async |call| {
                if call == 0 { Err(tonic::Status::unavailable("starting")) } else { Ok(()) }
            },
        )
        .listen();

    // Every gRPC call is a POST, so name the methods that are safe to retry.
    let client = Client::builder().retry(|retry| retry.grpc_methods(["test.Echo/Get"])).build();
    let mut echo = EchoClient::with_origin(client, url.parse()?);
    println!("{}", echo.get(note("hello")).await?.into_inner().text);

    let channel = Channel::from_shared(url)?.connect_lazy();
    let mut echo = EchoClient::new(OutboundLayer::new().channel(channel));

    // A stream may outlive the default deadline if it says so.
    let mut request = tonic::Request::new(futures_util::stream::iter(["one", "two"].map(note)));
    request.extensions_mut().insert(Timeout::head_only().idle(Duration::from_secs(60)));
    let mut echoes = echo.chat(request).await?.into_inner();
    while let Some(echo) = echoes.message().await? {
        println!("{}", echo.text);
    }
    Ok(())
}
