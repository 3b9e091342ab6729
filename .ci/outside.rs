//! The program that `.ci/package` builds outside the checkout.

use std::io::{Read, Write};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        let (mut socket, _) = listener.accept()?;
        let _request = socket.read(&mut [0; 1024])?;
        socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello")
    });

    let response = tower_outbound::Client::new().get(url.parse()?).await?;
    assert_eq!(response.into_body().bytes(1024).await?, "hello");
    println!("a call from outside the checkout was answered");
    Ok(())
}
