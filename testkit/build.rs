//! Generates the gRPC client and server of the echo service, without `protoc`.

use tonic_build::manual::{Builder, Method, MethodBuilder, Service};

fn method(name: &str, route: &str) -> MethodBuilder {
    (Method::builder().name(name).route_name(route))
        .input_type("crate::grpc::Note")
        .output_type("crate::grpc::Note")
        .codec_path("tonic_prost::ProstCodec")
}

fn main() {
    let echo = Service::builder()
        .name("Echo")
        .package("test")
        .method(method("get", "Get").build())
        .method(method("create", "Create").build())
        .method(method("chat", "Chat").client_streaming().server_streaming().build())
        .build();
    Builder::new().compile(&[echo]);
}
