//! The programs, run as users run them.

use std::process::Stdio;

use testkit::{
    Reply, RequestExt, Upstream, closed_port, eventually, get, hyper_client, ms, read, request,
    streaming,
};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

/// The exit code, and everything that was printed.
async fn run(program: &str, arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(program).args(arguments).output().await.unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn each_client_example_gets_its_answer() {
    for program in [
        env!("CARGO_BIN_EXE_hyper-client"),
        env!("CARGO_BIN_EXE_tonic-client"),
        env!("CARGO_BIN_EXE_reqwest-client"),
    ] {
        let (code, output) = run(program, &[]).await;
        assert!(code == Some(0) && output.contains("hello"), "{output}");
    }
}

#[tokio::test]
async fn the_tour_shows_a_socket_cap_and_no_duplicate_order() {
    let (code, output) = run(env!("CARGO_BIN_EXE_tour"), &[]).await;
    let row = |label: &str| -> Vec<usize> {
        let figures = output.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap();
        figures.split_whitespace().map(|figure| figure.parse().unwrap()).collect()
    };
    assert!(code == Some(0) && output.contains("\n8. "), "{output}");
    let sockets = row("peak sockets at the server");
    assert!(sockets[0] > 10 && sockets[1] <= 10, "{output}");
    assert_eq!(row("orders created"), [2, 1]);
}

#[tokio::test]
async fn a_short_soak_breaks_no_promise() {
    let (code, output) = run(env!("CARGO_BIN_EXE_soak"), &["--calls", "5000"]).await;
    assert!(code == Some(0) && output.matches("held:").count() == 6, "{output}");
}

#[tokio::test]
async fn the_probe_reports_on_real_calls() {
    const PROBE: &str = env!("CARGO_BIN_EXE_probe");
    let upstream = Upstream::new(|_| Reply::ok().after(ms(60))).listen().await;
    let url = upstream.url("/");
    let (code, output) = run(
        PROBE,
        &[&url, "-n", "8", "-c", "8", "--limit", "1", "-X", "put", "-H", "X-Trace :  a b"],
    )
    .await;
    for expected in ["new connection", "8 answered 200", "in flight", "the limit is too small"] {
        assert!(code == Some(0) && output.contains(expected), "{expected} in {output}");
    }
    assert!(
        upstream
            .received()
            .iter()
            .all(|seen| seen.method == "PUT" && seen.header("x-trace") == Some("a b"))
    );

    let json: serde_json::Value =
        serde_json::from_str(&run(PROBE, &[&url, "-n", "2", "--json"]).await.1).unwrap();
    assert!(json["statuses"]["200"] == 2 && json["pool"]["total"]["reused"] == 1, "{json}");

    let (dead, _reserved) = closed_port();
    let failures: [(&[&str], _, _); 4] = [
        (&[&dead, "-n", "1"], 1, "Connection refused"),
        (&["localhost"], 2, "must start with http://"),
        (&[&url, "--limit", "0"], 2, "--limit"),
        (&[&url, "-H", "nonsense"], 2, "Name: value"),
    ];
    for (arguments, expected_code, expected) in failures {
        let (code, output) = run(PROBE, arguments).await;
        assert!(code == Some(expected_code) && output.contains(expected), "{output}");
    }
}

#[tokio::test]
#[cfg(unix)]
async fn the_gateway_streams_inherits_deadlines_and_stops_gracefully() {
    const GATEWAY: &str = env!("CARGO_BIN_EXE_gateway");
    let upstream =
        Upstream::new(|seen| if seen.path() == "/hang" { Reply::hang() } else { Reply::ok() })
            .listen()
            .await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = include_str!("../gateway.toml")
        .replace(":8080", ":0")
        .replace("http://localhost:8081", &upstream.url(""));

    std::fs::write(&file, config.replace("calls = 20", "cals = 20")).unwrap();
    let (code, output) = run(GATEWAY, &[file.path().to_str().unwrap()]).await;
    assert!(code == Some(1) && output.contains("unknown field `cals`"), "{output}");

    std::fs::write(&file, config.replace("timeout = \"1s\"", "timeout = \"9s\"")).unwrap();
    let mut gateway = Command::new(GATEWAY)
        .arg(file.path())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let line =
        BufReader::new(gateway.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let (url, client) = (
        line.strip_prefix("listening on ").unwrap(),
        hyper_client(hyper_util::client::legacy::connect::HttpConnector::new()),
    );
    let fetch = async |request| {
        let response = client.request(request).await.unwrap();
        (response.status().as_u16(), read(response).await.unwrap())
    };

    let hasty = get(format!("{url}/demo/hang")).header("x-envoy-expected-rq-timeout-ms", "300");
    assert_eq!(fetch(hasty).await, (504, "Gateway Timeout".into()));
    assert!(
        upstream.received()[0]
            .header("x-envoy-upstream-rq-timeout-ms")
            .unwrap()
            .parse::<u32>()
            .unwrap()
            <= 300
    );
    assert_eq!(fetch(get(format!("{url}/demolition"))).await.0, 404);
    assert!(fetch(get(format!("{url}/metrics"))).await.1.contains("http_client_expiries_total"));
    assert!(fetch(get(format!("{url}/pool"))).await.1.contains(r#""expiries":{"head":1}"#));

    let (sender, body) = streaming();
    sender.data("first");
    let stop_midway = async {
        eventually("the first chunk", || {
            upstream.received().get(1).is_some_and(|seen| seen.body == b"first")
        })
        .await;
        run("sh", &["-c", &format!("kill {}", gateway.id().unwrap())]).await;
        eventually("no more accepting", || {
            std::net::TcpStream::connect(&url["http://".len()..]).is_err()
        })
        .await;
        drop(sender);
    };
    let (answer, ()) =
        tokio::join!(fetch(request("POST", format!("{url}/demo/up?a=b"), body)), stop_midway);
    assert_eq!(
        (answer, upstream.received()[1].uri.to_string()),
        ((200, "ok".into()), "/up?a=b".into())
    );
    assert!(gateway.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_layer_from_outside_waits_rejects_and_shows_in_the_snapshot() {
    let (code, output) = run(env!("CARGO_BIN_EXE_own-layer"), &[]).await;
    assert_eq!(code, Some(0), "{output}");
    for expected in [
        "too many writers for http://orders.test:80; the request was never sent",
        "most writes at once: 1",
        "errors: too_many_writers 1",
        "figures: writers 4",
        " write_turn ",
    ] {
        assert!(output.contains(expected), "{expected}: {output}");
    }
}

#[tokio::test]
async fn a_missing_file_of_roots_is_named_before_any_dial() {
    let mut probe = Command::new(env!("CARGO_BIN_EXE_probe"));
    probe
        .args(["https://127.0.0.1:1", "-n", "1"])
        .env("SSL_CERT_FILE", "no-such-file.pem")
        .env_remove("SSL_CERT_DIR");
    let output = String::from_utf8(probe.output().await.unwrap().stderr).unwrap();
    assert!(
        output.contains("no root certificates were loaded") && output.contains("no-such-file.pem"),
        "{output}"
    );
}

#[tokio::test]
async fn the_checkout_repeats_a_lost_charge_under_its_key() {
    let (code, output) = run(env!("CARGO_BIN_EXE_checkout"), &[]).await;
    assert!(code == Some(0) && output.starts_with(r#"{"cents":250}"#), "{output}");
    assert_eq!(output.matches("a charge with the key 17").count(), 2);
}
