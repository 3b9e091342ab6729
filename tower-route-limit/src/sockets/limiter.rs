//! The lock around the socket table, and the wait of a dial that has no place yet.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize};
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use tower_outbound_connect::Protocol;
use tower_outbound_connect::internal::{
    Admission, Dial, Socket, SocketEvent, SocketObserver, SocketStatus,
};
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{Call, Moment, Timer};
use tower_outbound_core::{Error, ErrorKind, Phase};

use super::table::{HANDOVER, SPARE_AFTER, SocketTable, id_of};
use crate::config::Config;
use crate::read_ahead;
use crate::route::{Common, RouteLimits};
use crate::slot::Slot;

const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(50);
const MAX_IDLE_SOCKETS: u64 = 4096;

/// A waiting dial looks again for a socket to close at this interval at most.
const MAX_REVIEW_INTERVAL: Duration = Duration::from_millis(250);

/// How long a dial waits for another that should bring an HTTP/2 connection, or for any socket at
/// all before a busy HTTP/2 connection is drained for it.
const LONG_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct SocketLimiter {
    table: Mutex<SocketTable>,
    common: Arc<Common>,
    /// Whether calls of several routes can use one pool.
    routes_share_pools: bool,
    idle: AtomicIsize,
    max_idle: isize,
    /// When the responses on all sockets were last read ahead.
    read_ahead_at: Mutex<Option<Moment>>,
}

/// Half of what the process may open, so that a crawler does not run out of descriptors.
fn default_max_idle() -> usize {
    #[cfg(unix)]
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    #[cfg(not(unix))]
    let descriptors = None::<u64>;
    descriptors.map_or(MAX_IDLE_SOCKETS, |limit| (limit / 2).min(MAX_IDLE_SOCKETS)) as usize
}

impl SocketLimiter {
    pub(crate) fn new(config: &Config, common: Arc<Common>) -> Self {
        let max_idle = config.total_idle_sockets.unwrap_or_else(default_max_idle);
        Self {
            table: Mutex::new(SocketTable::new(config.total_sockets)),
            common,
            routes_share_pools: config.route_by.is_set(),
            idle: AtomicIsize::new(0),
            max_idle: max_idle.try_into().unwrap_or(isize::MAX),
            read_ahead_at: Mutex::default(),
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut SocketTable) -> T) -> T {
        let mut table = self.table.lock();
        let result = change(&mut table);
        self.common.dials_wait.store(table.waiting > 0, SeqCst);
        let wakeups = std::mem::take(&mut table.wakeups);
        drop(table);
        wakeups.into_iter().for_each(Waker::wake);
        result
    }

    /// The route of this layer in which `call` has its slot.
    pub(crate) fn route_of(&self, call: &Call) -> Option<Arc<RouteLimits>> {
        let slot = call.guard(|slot: &Slot| Arc::ptr_eq(&slot.route.common, &self.common))?;
        Some(slot.route.clone())
    }

    pub(crate) fn follow_limit(&self, route: &Arc<RouteLimits>) {
        self.change(|table| table.trim(id_of(route)));
    }

    pub(crate) fn admit(self: &Arc<Self>, dial: Arc<Dial>, route: Arc<RouteLimits>) -> Admission {
        let (config, limiter) = (route.queues[0].config, self.clone());
        dial.socket()
            .limit_lifetime(config.idle_timeout.unwrap_or(DEFAULT_IDLE_TIMEOUT), config.max_age);
        Box::pin(async move {
            let socket = dial.socket();
            wait(&dial, None, |_, _| !dial.is_inferred() || !expects_http2(&route, socket)).await?;
            let listed = Arc::<AtomicBool>::default();
            let observer =
                Observer { limiter: limiter.clone(), route: route.clone(), listed: listed.clone() };
            socket.observe(Arc::new(observer));
            limiter.change(|table| table.request(socket, &route, listed));
            wait(&dial, Some(Phase::Queue), |waker, waited| {
                waited.into_iter().for_each(|waited| limiter.review(&dial, &route, waited));
                limiter.table.lock().poll_place(socket.id, waker)
            })
            .await
        })
    }

    fn review(&self, dial: &Dial, route: &Arc<RouteLimits>, waited: Duration) {
        let id = dial.socket().id;
        // Only a socket's own task closes it, and the runtime of that task may have stopped.
        let is_stuck = |it: &Arc<Socket>| it.idle_since().is_some() && it.is_on_other_runtime();
        if let Some(stuck) = self.change(|table| table.review(id)).filter(is_stuck) {
            return if waited >= SPARE_AFTER {
                stuck.detach()
            };
        }
        if route.sockets.load(Relaxed) >= route.socket_cap() {
            read_ahead_on(route);
            self.detach_released_streams(dial, route);
        } else if self.is_read_ahead_due() {
            self.change(|table| table.routes_with_sockets())
                .iter()
                .for_each(|it| read_ahead_on(it));
        }
        if waited >= LONG_WAIT {
            self.change(|table| table.drain_one_for(id));
        }
    }

    fn is_read_ahead_due(&self) -> bool {
        let (mut last, now) = (self.read_ahead_at.lock(), Moment::now());
        last.is_none_or(|at| now >= at + MAX_REVIEW_INTERVAL) && last.replace(now) != Some(now)
    }

    /// A retired HTTP/2 connection whose streams hold no slots could keep its place for ever.
    fn detach_released_streams(&self, dial: &Dial, route: &Arc<RouteLimits>) {
        if route.queues[0].config.release_at_head && route.speaks_http2.load(Relaxed) {
            let sockets = self.table.lock().sockets_of(id_of(route));
            // hyper-util dials beside an HTTP/2 connection only if that has had a `GOAWAY`.
            let is_retired = |it: &Socket| {
                it.is_retiring() || (dial.is_inferred() && it.shares_pool_with(dial.socket()))
            };
            let is_http2 = |it: &Socket| it.status().1 == Protocol::Http2;
            let released = sockets
                .iter()
                .find(|it| is_http2(it) && is_retired(it) && it.carries_only_answered_calls());
            released.into_iter().for_each(Socket::detach);
        }
    }
}

/// Responses that nobody reads hold sockets just as they hold slots.
fn read_ahead_on(route: &RouteLimits) {
    route.queues.iter().for_each(|queue| read_ahead::start_all(queue.gate.responses()));
}

/// Whether another dial is about to put an HTTP/2 connection, which serves all, into hyper-util's
/// pool. If not, this dial becomes the one that others wait for.
fn expects_http2(route: &RouteLimits, socket: &Arc<Socket>) -> bool {
    let mut last = route.last_dial.lock();
    let is_coming = |(other, began): &(std::sync::Weak<Socket>, Moment)| {
        let other = other.upgrade().filter(|it| it.shares_pool_with(socket) && !it.is_retiring());
        other.is_some_and(|other| match (other.status(), other.opened()) {
            ((SocketStatus::Closed, _), _) => false,
            ((_, protocol), Some(opened)) => {
                protocol == Protocol::Http2 && opened.elapsed() < SPARE_AFTER
            }
            (_, None) => began.elapsed() < LONG_WAIT,
        })
    };
    let expects = route.speaks_http2.load(Relaxed) && last.as_ref().is_some_and(is_coming);
    if !expects {
        *last = Some((Arc::downgrade(socket), Moment::now()));
    }
    expects
}

/// Waits in `phase` until `is_over`, which is asked when woken and at growing intervals. At those it
/// is told how long the wait has been.
async fn wait(
    dial: &Dial,
    phase: Option<Phase>,
    mut is_over: impl FnMut(&Waker, Option<Duration>) -> bool,
) -> Result<(), Error> {
    let (began, mut timer, mut resume_with) = (Moment::now(), Timer::default(), None);
    let (mut interval, mut review_at) = (HANDOVER, began + HANDOVER);
    poll_fn(|cx| {
        let mut waited = None;
        loop {
            // Dialling for nobody would take a place that a live call needs.
            if dial.is_inferred() && dial.origin().is_some() && dial.waiting().is_none() {
                return Poll::Ready(Err(dial
                    .error(ErrorKind::Connect)
                    .with_note("no longer needed")));
            } else if is_over(cx.waker(), waited) {
                resume_with.into_iter().for_each(|phase| _ = dial.enter(phase));
                return Poll::Ready(Ok(()));
            }
            resume_with = resume_with.or_else(|| Some(dial.enter(phase?)));
            ready!(timer.poll_until(review_at, cx));
            interval = (interval * 2).min(MAX_REVIEW_INTERVAL);
            (waited, review_at) = (Some(began.elapsed()), Moment::now() + interval);
        }
    })
    .await
}

struct Observer {
    limiter: Arc<SocketLimiter>,
    /// The route that dialled the socket.
    route: Arc<RouteLimits>,
    /// The socket is in the table's idle lists.
    listed: Arc<AtomicBool>,
}

impl SocketObserver for Observer {
    #[inline]
    fn event(&self, socket: &Arc<Socket>, event: SocketEvent) {
        let SocketEvent::Moved { from, to } = event else { return };
        let (limiter, id) = (&*self.limiter, socket.id);
        if from.0 == SocketStatus::Idle {
            limiter.idle.fetch_sub(1, Relaxed);
        }
        let is_open =
            matches!(to.0, SocketStatus::Idle | SocketStatus::Active | SocketStatus::Untracked);
        if is_open
            && (from.1 != to.1 || matches!(from.0, SocketStatus::Queued | SocketStatus::Dialling))
        {
            self.route.speaks_http2.store(to.1 == Protocol::Http2, Relaxed);
            limiter.change(|table| table.set_http2(id, to.1 == Protocol::Http2));
        }
        match to.0 {
            SocketStatus::Idle => {
                let is_surplus = limiter.idle.fetch_add(1, Relaxed) >= limiter.max_idle;
                let is_wanted = limiter.common.dials_wait.load(SeqCst)
                    || self.route.sockets.load(Relaxed) > self.route.socket_cap();
                if is_surplus || is_wanted || !self.listed.load(SeqCst) {
                    limiter.change(|table| {
                        table.list(id, socket.idle_since().unwrap_or_else(Moment::now));
                        table.released(id);
                        _ = is_surplus && table.close_longest_idle(None);
                    });
                }
            }
            SocketStatus::Upgraded | SocketStatus::Detached | SocketStatus::Closed => {
                limiter.change(|table| table.remove(id));
            }
            _ => {}
        }
    }

    #[inline]
    fn taken(&self, socket: &Arc<Socket>, call: &Call) {
        if let Some(route) =
            self.limiter.routes_share_pools.then(|| self.limiter.route_of(call)).flatten()
        {
            self.limiter.change(|table| table.transfer(socket.id, &route));
        }
    }
}
