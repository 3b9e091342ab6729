//! Against nginx, HAProxy and Caddy. `.ci/real-servers` starts them and runs these tests.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use http::Version;
use testkit::{drain, get, ms, post, read};
use tokio::time::sleep;
use tower_outbound::{Client, Error};

const NGINX: &str = "http://127.0.0.1:18480";
const NGINX_TLS: &str = "https://localhost:18481";
const HAPROXY: &str = "http://127.0.0.1:18482";
const HAPROXY_TLS: &str = "https://localhost:18483";
const CADDY: &str = "http://127.0.0.1:18484";
const CADDY_TLS: &str = "https://localhost:18485";

fn directory() -> String {
    std::env::var("SERVERS").expect("run by .ci/real-servers")
}

async fn status(client: &Client, url: String) -> Result<u16, Error> {
    let response = client.send(get(url)).await?;
    let status = response.status().as_u16();
    drain(response.into_body()).await.map(|_| status)
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn posts_never_meet_a_short_keep_alive() {
    let client = Client::new();
    for gap in [0, 990, 1000, 1010] {
        sleep(ms(gap)).await;
        read(client.send(post(NGINX, "order")).await.unwrap()).await.unwrap();
    }
    let closes = client.metrics().snapshot().total.sockets.unwrap().closes;
    assert_eq!(closes, [("idle", 3)].into());
}

#[tokio::test]
#[ignore = "needs nginx and HAProxy"]
async fn connections_that_the_server_retires_fail_no_call() {
    for (url, version) in [
        (NGINX, Version::HTTP_11),
        (NGINX_TLS, Version::HTTP_2),
        (HAPROXY, Version::HTTP_11),
        (HAPROXY_TLS, Version::HTTP_2),
    ] {
        let client = Client::builder().limit(|limit| limit.limit(8)).build();
        let call = async |_| {
            let response = client.send(get(url)).await.unwrap();
            assert_eq!((response.version(), read(response).await.unwrap()), (version, "ok".into()));
        };
        join_all((0..1000).map(call)).await;
        let dials = client.metrics().snapshot().total.sockets.unwrap().dials;
        assert!(
            dials >= 1000 / 50 || url == HAPROXY || url == HAPROXY_TLS,
            "`keepalive_requests` did not bite: {dials}"
        );
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_limit_keeps_within_limit_conn_and_retry_after_within_limit_req() {
    let downloads = async |limit| {
        let client =
            Client::builder().limit(|it| it.limit(limit)).retry(|it| it.attempts(1)).build();
        let statuses =
            join_all((0..12).map(|_| status(&client, format!("{NGINX}/conn/file")))).await;
        statuses.into_iter().filter(|status| *status.as_ref().unwrap() == 200).count()
    };
    assert_eq!((downloads(12).await, downloads(4).await), (4, 12));

    let client = Client::new();
    let statuses = join_all((0..20).map(|_| status(&client, format!("{NGINX}/req/small")))).await;
    assert!(statuses.into_iter().all(|status| status.unwrap() == 200));
    assert!(client.metrics().snapshot().total.retries.unwrap()["status"] >= 5);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx and HAProxy"]
async fn reloads_under_load_lose_no_get_and_duplicate_no_post() {
    let ids = AtomicUsize::new(0);
    for (server, urls) in [
        ("nginx", [NGINX, NGINX_TLS]),
        ("haproxy", [HAPROXY, HAPROXY_TLS]),
        ("caddy", [CADDY, CADDY_TLS]),
    ] {
        let (client, done) = (Client::new(), AtomicBool::new(false));
        let caller = async |url| {
            let mut posts = Vec::new();
            while !done.load(SeqCst) {
                assert_eq!(status(&client, format!("{url}/")).await.unwrap(), 200);
                let id = ids.fetch_add(1, SeqCst);
                let result = client.send(post(format!("{url}/?id={id}"), "order")).await;
                posts.push((
                    id,
                    result.map(|response| response.status()).map_err(|error| error.delivery()),
                ));
            }
            posts
        };
        let reloads = async {
            for _ in 0..15 {
                sleep(ms(200)).await;
                let reload = tokio::process::Command::new("bash")
                    .arg(format!("{}/reload-{server}", directory()))
                    .status();
                assert!(reload.await.unwrap().success());
            }
            done.store(true, SeqCst);
        };
        let (posts, ()) = tokio::join!(join_all(urls.repeat(8).into_iter().map(caller)), reloads);
        let posts = posts.concat();

        // One worker writes the log in order, so once this is answered the rest are in it.
        status(&client, NGINX.into()).await.unwrap();
        let log = std::fs::read_to_string(format!("{}/access.log", directory())).unwrap();
        let mut runs = HashMap::<usize, usize>::new();
        log.lines()
            .filter_map(|line| line.strip_prefix("POST ")?.parse().ok())
            .for_each(|id| *runs.entry(id).or_default() += 1);
        for (id, result) in &posts {
            let allowed = match result {
                Ok(status) if status.is_success() => 1..=1,
                Err(delivery) if delivery.is_unprocessed() => 0..=0,
                _ => 0..=1,
            };
            assert!(
                allowed.contains(runs.get(id).unwrap_or(&0)),
                "POST {id} ({result:?}) ran {:?} times",
                runs.get(id)
            );
        }
        let failed = posts.iter().filter(|(_, result)| result.is_err()).count();
        println!(
            "{server}: 15 reloads, {0} GETs and {0} POSTs, of which {failed} POSTs failed",
            posts.len()
        );
        assert!(posts.len() > 500);
    }
}
