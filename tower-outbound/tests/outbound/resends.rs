//! No resend is free without bound.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use testkit::frames::Frames;
use testkit::{Reply, Upstream, ms, settle};
use tokio::time::{sleep, timeout};
use tower_outbound::Client;

use crate::{API, both_pools};

#[tokio::test(start_paused = true)]
async fn a_server_that_drops_busy_connections_sees_no_more_than_the_budget() {
    for setup in both_pools(true) {
        let seen = Arc::new(AtomicUsize::new(0));
        let count = seen.clone();
        let upstream = Upstream::raw(move |_, io| {
            let count = count.clone();
            async move {
                let mut frames = Frames::accept(io).await;
                let reading = async {
                    while frames.next_request().await.is_some() {
                        count.fetch_add(1, SeqCst);
                    }
                };
                _ = timeout(ms(30), reading).await;
            }
        });
        let results = setup.over(Client::builder(), &upstream).burst(API, 100).await;
        assert!(results.iter().all(Result::is_err));
        assert!((101..=220).contains(&seen.load(SeqCst)), "{setup:?}: {seen:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_kills_its_socket_gets_one_free_resend_on_a_new_one() {
    for setup in both_pools(false) {
        let upstream = Upstream::new(|seen| match seen.path() {
            "/fatal" => Reply::close(),
            _ => Reply::ok().after(ms(1 + seen.index as u64 % 7)),
        });
        let client = setup.over(Client::builder(), &upstream);
        client.burst(API, 50).await;
        let others = (0..20).map(|_| async {
            for _ in 0..100 {
                client.fetch(API).await.unwrap();
                settle().await;
            }
        });
        let fatal = async {
            sleep(ms(20)).await;
            client.fetch("http://api.test/fatal").await.unwrap_err()
        };
        let (_, error) = tokio::join!(futures_util::future::join_all(others), fatal);
        let mut runs = upstream.received();
        runs.retain(|seen| seen.path() == "/fatal");
        assert_eq!((runs.len(), error.attempts()), (4, 4), "{setup:?}");
        // hyper-util hands out whichever socket comes free first.
        assert!(setup.hyper_util || runs[1].index_on_connection == 0);
    }
}
