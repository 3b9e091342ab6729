//! Two replicas of servers that we did not write, restarted in turn under load. They have small limits
//! on streams and on a connection's age. `.ci/real-servers` runs this.

#![cfg(unix)]

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use hyper_util::client::legacy::connect::HttpConnector;
use testkit::grpc::{EchoClient, note};
use testkit::{ms, post, read};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tower_outbound::Client;

const PORTS: [u16; 2] = [18487, 18488];
const URL: &str = "http://127.0.0.1:18487";

async fn start(protocol: &str, port: u16, log: &Path) -> Child {
    let (program, script) =
        if protocol == "grpc" { ("/usr/bin/python3", "grpcio.py") } else { ("node", "node.js") };
    let mut command = Command::new(program);
    command
        .arg(Path::new("tests/servers").join(script))
        .args([protocol, &port.to_string()])
        .arg(log);
    let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let ready = BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap();
    assert_eq!(ready.as_deref(), Some("ready"));
    child
}

/// Makes a write without a key, and says whether it succeeded.
macro_rules! write_with {
    ($client:expr, $protocol:expr, $id:expr) => {
        if $protocol == "grpc" {
            let mut echo = EchoClient::with_origin($client.clone(), URL.parse().unwrap());
            echo.get(note(&$id.to_string())).await.is_ok()
        } else {
            let request = post(format!("{URL}/{}", $id), "order").map(tonic::body::Body::new);
            match tower::ServiceExt::oneshot($client.clone(), request).await {
                Ok(response) => response.status() == 200 && read(response).await.is_ok(),
                Err(_) => false,
            }
        }
    };
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Node and grpcio"]
async fn rolling_restarts_run_no_write_twice_and_fail_no_more_than_under_hyper_util() {
    for protocol in ["http", "http2", "grpc"] {
        let (log, is_http2) = (tempfile::NamedTempFile::new().unwrap(), protocol != "http");
        let mut servers = join_all(PORTS.map(|port| start(protocol, port, log.path()))).await;
        let addresses = PORTS.map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let ours = Client::builder()
            .hyper(|it| it.http2_only(is_http2))
            .pool(|it| it.addresses(URL, addresses))
            .build();
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let bare =
            testkit::hyper_builder().http2_only(is_http2).build::<_, tonic::body::Body>(connector);
        let (ids, done) = (AtomicUsize::new(0), AtomicBool::new(false));

        let caller = async |is_ours: bool| {
            let mut results = Vec::new();
            while !done.load(SeqCst) {
                let id = ids.fetch_add(1, SeqCst);
                results.push((
                    id,
                    if is_ours {
                        write_with!(ours, protocol, id)
                    } else {
                        write_with!(bare, protocol, id)
                    },
                ));
                tokio::time::sleep(ms(5)).await;
            }
            results
        };
        let restarts = async {
            for index in [0, 1, 0, 1] {
                tokio::time::sleep(ms(800)).await;
                let stop = format!("kill {}", servers[index].id().unwrap());
                Command::new("sh").args(["-c", &stop]).status().await.unwrap();
                servers[index].wait().await.unwrap();
                servers[index] = start(protocol, PORTS[index], log.path()).await;
            }
            done.store(true, SeqCst);
        };
        let (ours, bare, ()) = tokio::join!(
            join_all([true; 20].map(caller)),
            join_all([false; 20].map(caller)),
            restarts
        );
        let (ours, bare) = (ours.concat(), bare.concat());

        let mut runs = HashMap::<usize, usize>::new();
        std::fs::read_to_string(log.path())
            .unwrap()
            .lines()
            .for_each(|id| *runs.entry(id.parse().unwrap()).or_default() += 1);
        for (id, is_ok) in &ours {
            assert!(
                (usize::from(*is_ok)..=1).contains(runs.get(id).unwrap_or(&0)),
                "{protocol}: {id} ran {:?} times",
                runs.get(id)
            );
        }
        let [failed, bare_failed] =
            [&ours, &bare].map(|it| it.iter().filter(|(_, is_ok)| !is_ok).count());
        println!(
            "{protocol}: {failed} of {} writes failed; over hyper-util {bare_failed} of {}",
            ours.len(),
            bare.len()
        );
        assert!(ours.len() > 500 && failed <= bare_failed && failed * 50 <= ours.len());
        for mut server in servers {
            server.kill().await.unwrap();
        }
    }
}
