//! Findings about waits inside this process.

use std::time::Duration;

use tower_outbound_connect::internal::SocketStatus;
use tower_outbound_core::Phase;
use tower_outbound_core::internal::Brief;
use tower_outbound_core::kit::Figure;

use super::{NOTICEABLE, Verdict, count};
use crate::tally::Latency;
use crate::view::View;

/// A call this many times as long as a quick one is of another kind.
const SLOW_FACTOR: u32 = 10;

const RATE: Phase = Phase::Wait("rate");

/// Calls that failed because they never got a slot.
fn lost_in_queue(view: &View) -> u64 {
    let counts = &view.recent.counts;
    count(&counts.expiries, Phase::Queue.as_str())
        + count(&counts.rejections, "queue_full")
        + count(&counts.rejections, "shed")
}

/// Whether a wait is long, and takes a quarter of the time that calls spend past the limit's queue.
fn hurts(wait: &Latency, view: &View) -> bool {
    let whole = view.recent.total.sum().saturating_sub(view.recent.phase(Phase::Queue).sum());
    wait.quantile(0.9) >= NOTICEABLE && wait.sum() * 4 >= whole
}

fn queue_hurts(view: &View) -> bool {
    let queue = view.recent.phase(Phase::Queue);
    lost_in_queue(view) > 0
        || (queue.quantile(0.9) >= NOTICEABLE && queue.sum() * 4 >= view.recent.total.sum())
}

pub(super) fn unread_responses(view: &View) -> Verdict {
    let patience =
        if view.waiting > 0 || queue_hurts(view) { NOTICEABLE } else { Duration::from_secs(1) };
    let ages = || view.unread_for.iter().filter(|age| **age >= patience);
    let (held, oldest) = (ages().count(), Brief(*ages().max()?));
    Some((
        format!("{held} unread, the oldest for {oldest}, with {} in the queue", view.waiting),
        "read each response body to its end, or drop it, before doing other work".into(),
    ))
}

pub(super) fn streams_hold_slots(view: &View) -> Verdict {
    let (limit, in_flight) = (view.limit()?, view.live.saturating_sub(view.waiting));
    let ages = || view.streaming_for.iter().filter(|age| **age >= Duration::from_secs(1));
    let (streams, oldest) = (ages().count() as u64, Brief(*ages().max()?));
    // With more calls in flight than slots, the streams have released theirs.
    (2 * streams >= limit && in_flight <= limit && (view.waiting > 0 || queue_hurts(view))).then(
        || {
            (
                format!("{streams} of {limit} slots are held by streams, the oldest for {oldest}"),
                "give the streaming endpoints a `Lane` of their own".into(),
            )
        },
    )
}

pub(super) fn stream_limit(view: &View) -> Verdict {
    let streams = view.figures.get("stream_limit")? as u64;
    let sockets = view.sockets?.of_any_protocol(SocketStatus::Active).max(1);
    let is_binding = view.limit().is_none_or(|limit| sockets * streams < limit);
    (is_binding && (view.waiting > 0 || queue_hurts(view))).then(|| {
        (
            format!(
                "the server allows {streams} streams on a connection, and the socket cap is reached"
            ),
            "raise `total_sockets`, or the server's limit on streams".into(),
        )
    })
}

pub(super) fn rate_holds_back(view: &View) -> Verdict {
    let (wait, refused) =
        (view.recent.phase(RATE), count(&view.recent.counts.rejections, "rate_limited"));
    (refused > 0 || hurts(wait, view)).then(|| {
        (
            format!(
                "the wait for a turn is {} at p90, and {refused} calls were turned away",
                Brief(wait.quantile(0.9))
            ),
            "make fewer calls, or raise the rate if the upstream's quota allows".into(),
        )
    })
}

pub(super) fn local_wait(view: &View) -> Verdict {
    let is_ours = |phase: Phase| match phase {
        Phase::Send => view.shows_connections(),
        Phase::Wait(_) => phase != RATE,
        phase => phase == Phase::Ready,
    };
    let (phase, wait) =
        view.recent.phases().find(|(phase, wait)| is_ours(*phase) && hurts(wait, view))?;
    let place = match phase {
        Phase::Wait(label) => format!("as `{label}`"),
        _ => "in a service below these layers".into(),
    };
    Some((
        format!("before they are sent, calls wait {} at p90 {place}", Brief(wait.quantile(0.9))),
        "the upstream has no part in it: look at that layer's buffer, rate or concurrency limit"
            .into(),
    ))
}

pub(super) fn starvation(view: &View) -> Verdict {
    if view.figures.parts(Figure::LIMIT).count() != 1 || !queue_hurts(view) {
        return None;
    }
    let head = view.head().0;
    let fast = head.quantile(0.25);
    let slow = (fast * SLOW_FACTOR).max(NOTICEABLE);
    let running_slowly = || view.running_for.iter().filter(|time| **time >= slow);
    let slow_time = head.sum_from(slow) + running_slowly().sum();
    let all_time = head.sum() + view.running_for.iter().sum();
    let longest = head.quantile(1.0).max(running_slowly().max().copied().unwrap_or_default());
    (head.count() >= 3 && !slow_time.is_zero() && slow_time * 2 > all_time).then(|| {
        let share = slow_time.div_duration_f64(all_time) * 100.0;
        (
            format!(
                "quick calls take {}, but calls of up to {} had {share:.0}% of the slots' time",
                Brief(fast),
                Brief(longest)
            ),
            "give the slow endpoints a `Lane` of their own".into(),
        )
    })
}

pub(super) fn limit_too_small(view: &View) -> Verdict {
    let (limit, recent) = (view.limit().filter(|_| queue_hurts(view))?, &view.recent);
    let lost = lost_in_queue(view);
    // Little's law. Callers that wait for their turn hide their true rate, but not their number.
    let head = view.head().0;
    let per_call =
        (head.sum() + recent.phase(Phase::Body).sum()).as_secs_f64() / head.count().max(1) as f64;
    let span =
        recent.first_and_last_arrival.map_or(0.0, |(first, last)| (last - first).as_secs_f64());
    let by_rate = (1.2 * per_call * recent.arrivals as f64 / span).ceil() as u64;
    let needed = if lost > 0 && by_rate > limit {
        by_rate.min(recent.peak_demand.max(limit + lost))
    } else {
        recent.peak_demand
    };
    let evidence = format!(
        "the limit is {limit} and peak demand {}; the wait for a slot is {} at p90, and {lost} calls never got one",
        recent.peak_demand,
        Brief(recent.phase(Phase::Queue).quantile(0.9)),
    );
    Some((
        evidence,
        format!("raise the limit to {}, if the upstream can take that", needed.max(limit + 1)),
    ))
}
