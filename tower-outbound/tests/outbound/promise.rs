//! At most once, and the same bytes every time, over random bodies, faults and timings.

use std::sync::Mutex;

use fastrand::Rng;
use testkit::{Dialer, Reply, RequestExt, Upstream, full, ms, read, request, secs, streaming};
use tokio::time::{sleep, timeout};
use tower_outbound::retry::{Hedge, RetryBudget};
use tower_outbound::{Client, Timeout};

use crate::API;

fn payload(id: u64) -> Vec<u8> {
    let mut rng = Rng::with_seed(id);
    let mut bytes = vec![0; [0, 10, 3000, 90_000][rng.usize(..4)]];
    rng.fill(&mut bytes);
    bytes
}

fn faulty(seed: u64) -> Upstream {
    let rng = Mutex::new(Rng::with_seed(seed));
    Upstream::new(move |_| {
        let rng = &mut *rng.lock().unwrap();
        let reply = match rng.u8(..10) {
            0 => Reply::close(),
            1 => Reply::hang(),
            2 => Reply::status(503).text("busy"),
            3 => Reply::status(503).early(),
            4 => Reply::status(503).without_reading(),
            _ => Reply::ok(),
        };
        if rng.bool() { reply } else { reply.after(ms(rng.u64(..60))) }
    })
}

/// Makes one call, and says whether it was reported as unprocessed.
async fn call(client: Client, id: u64) -> bool {
    let (mut rng, bytes) = (Rng::with_seed(!id), payload(id));
    let body = if rng.bool() {
        full(bytes)
    } else {
        let ((sender, body), mut rng) = (streaming(), rng.fork());
        tokio::spawn(async move {
            for chunk in bytes.chunks(rng.usize(1..=bytes.len().max(1)).max(bytes.len() / 20)) {
                sleep(ms(rng.u64(..5))).await;
                sender.data(chunk.to_vec());
            }
        });
        body
    };
    let request = match id % 3 {
        0 => request("POST", API, body),
        1 => request("POST", API, body).header("idempotency-key", &id.to_string()),
        _ => request("PUT", API, body),
    };
    sleep(ms(rng.u64(..300))).await;
    let request = request.header("id", &id.to_string()).with(Timeout::total(ms(rng.u64(1..400))));
    let whole = async { read(client.send(request).await?).await };
    let result = timeout(ms(rng.u64(1..900)), whole).await;
    result.is_ok_and(|result| result.is_err_and(|error| error.delivery().is_unprocessed()))
}

#[tokio::test(start_paused = true)]
async fn a_plain_post_arrives_at_most_once_and_every_complete_attempt_is_the_original() {
    let (mut resent, mut unsent) = (0, 0);
    for seed in 0..48 {
        fastrand::seed(seed);
        let (upstream, [http2, hedging, capped]) =
            (faulty(seed), [1, 2, 4].map(|bit| seed & bit != 0));
        let dialer = Dialer::slow(&upstream, ms(seed % 30));
        let limit = [1, 2, 6][seed as usize % 3];
        let client = Client::builder()
            .hyper(|it| it.http2_only(http2))
            .limit(|it| it.limit(limit))
            .deadline(|it| if capped { it.attempt_timeout(ms(50)) } else { it })
            .retry(|it| {
                it.replay_buffer(50_000).backoff(ms(10), ms(40)).budget(RetryBudget::new(
                    5.0,
                    0,
                    secs(10),
                ))
            })
            .retry(|it| if hedging { it.hedge(Hedge::after(ms(20)).keyed(true)) } else { it })
            .build_with_connector(dialer.clone());
        let ids = seed * 100..seed * 100 + 30;
        let calls: Vec<_> = ids.clone().map(|id| tokio::spawn(call(client.clone(), id))).collect();
        sleep(ms(150)).await;
        upstream.restart();
        let unprocessed = futures_util::future::try_join_all(calls).await.unwrap();
        sleep(secs(1)).await;

        let received = upstream.received();
        for (id, unprocessed) in ids.zip(unprocessed) {
            let attempts: Vec<_> =
                received.iter().filter(|seen| seen.header("id") == Some(&id.to_string())).collect();
            assert!(
                id % 3 != 0 || attempts.len() <= 1,
                "seed {seed}: POST {id} arrived {} times",
                attempts.len()
            );
            assert!(
                !unprocessed || attempts.is_empty(),
                "seed {seed}: {id} arrived though reported unsent"
            );
            assert!(
                attempts.iter().all(|seen| !seen.complete || seen.body == payload(id)),
                "seed {seed}: {id} changed"
            );
            resent += usize::from(attempts.len() > 1);
            unsent += usize::from(unprocessed);
        }
        let (usage, total) =
            (client.limits().usage(API).unwrap(), client.metrics().snapshot().total);
        assert_eq!((usage.in_use, usage.waiting, total.in_flight), (0, 0, 0), "seed {seed}");
        assert!(dialer.sockets().peak() <= limit, "seed {seed}");
    }
    assert!(
        resent > 100 && unsent > 50,
        "the faults were too mild: {resent} resent, {unsent} unsent"
    );
}
