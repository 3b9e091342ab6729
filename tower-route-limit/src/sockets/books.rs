//! Which sockets count against which route, which dial is next, and which socket makes room.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use tower_outbound_core::internal::{Moment, Socket};
use tower_outbound_core::{CloseReason, Protocol};

use super::Keeper;
use crate::queue::Queue;

/// How long hyper may take to put a socket that has come free back into its pool. A dial that has
/// waited this long beside an idle socket belongs to a pool that does not have it.
pub(super) const HANDOVER: Duration = Duration::from_millis(10);

/// A socket idle for this long is not part of its route's working set. Closing a busier one for
/// another route would only trade one handshake for another.
pub(super) const SPARE_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Books {
    total: usize,
    count: usize,
    /// Dialling, active and idle sockets, by the address of their queue.
    places: HashMap<usize, Vec<Arc<Keeper>>>,
    pub(super) waiters: Vec<Waiter>,
}

pub(super) struct Waiter {
    pub(super) keeper: Arc<Keeper>,
    pub(super) queue: Arc<Queue>,
    pub(super) since: Moment,
    pub(super) waker: Option<Waker>,
    /// The socket that is closing to make room for this dial.
    pub(super) victim: Option<Arc<Keeper>>,
}

fn address(queue: &Queue) -> usize {
    ptr::from_ref(queue).addr()
}

pub(super) fn count(queue: &Queue) -> usize {
    queue.sockets.load(Relaxed)
}

/// A socket that a waiting dial might close.
pub(super) struct Candidate<'a> {
    pub(super) socket: &'a Socket,
    pub(super) idle: Duration,
    pub(super) queue: &'a Queue,
    /// The [share](Books::share) of that queue.
    pub(super) share: usize,
}

impl Waiter {
    /// Whether this dial, whose queue has `share`, deserves the place of `other`.
    pub(super) fn outranks(&self, share: usize, other: &Candidate<'_>, now: Moment) -> bool {
        let same_queue = ptr::eq(&*self.queue, other.queue);
        if !same_queue && count(&self.queue) >= self.queue.limit() {
            false
        } else if other.socket.shares_pool_with(&self.keeper.socket) {
            other.socket.is_retiring() || (other.idle >= HANDOVER && now >= self.since + HANDOVER)
        } else {
            same_queue || share == 0 || other.share > share + 1 || other.idle >= SPARE_AFTER
        }
    }
}

impl Books {
    pub(super) fn new(total: Option<usize>) -> Self {
        Self {
            total: total.unwrap_or(usize::MAX),
            count: 0,
            places: HashMap::new(),
            waiters: Vec::new(),
        }
    }

    pub(super) fn of(&self, queue: &Queue) -> &[Arc<Keeper>] {
        self.places.get(&address(queue)).map_or(&[], Vec::as_slice)
    }

    pub(super) fn insert(&mut self, queue: &Arc<Queue>, keeper: Arc<Keeper>) {
        keeper.charge_to(queue.clone());
        self.places.entry(address(queue)).or_default().push(keeper);
        queue.sockets.fetch_add(1, Relaxed);
        self.count += 1;
    }

    pub(super) fn extract(&mut self, keeper: &Keeper) -> Option<Arc<Keeper>> {
        let queue = keeper.queue();
        let places = self.places.get_mut(&address(&queue))?;
        let keeper = places.swap_remove(places.iter().position(|other| ptr::eq(&**other, keeper))?);
        if places.is_empty() {
            self.places.remove(&address(&queue));
        }
        queue.sockets.fetch_sub(1, Relaxed);
        self.count -= 1;
        Some(keeper)
    }

    pub(super) fn position(&self, keeper: &Keeper) -> Option<usize> {
        self.waiters.iter().position(|waiter| ptr::eq(&*waiter.keeper, keeper))
    }

    /// Whether another dial is about to put an HTTP/2 connection, which serves all, into the pool.
    fn expects_http2(&self, queue: &Queue, dial: &Socket) -> bool {
        queue.speaks_http2.load(Relaxed)
            && self.of(queue).iter().map(|keeper| &keeper.socket).any(|other| {
                let arriving = |opened: Moment| {
                    other.status().1 == Protocol::Http2 && opened.elapsed() < SPARE_AFTER
                };
                other.shares_pool_with(dial)
                    && !other.is_retiring()
                    && other.opened().is_none_or(arriving)
            })
    }

    pub(super) fn may_dial(&self, queue: &Queue, dial: &Socket) -> bool {
        count(queue) < queue.limit() && self.count < self.total && !self.expects_http2(queue, dial)
    }

    /// Lets waiting dials begin: first the one that `freed` made room for, then the poorest route's.
    pub(super) fn admit(&mut self, freed: Option<&Keeper>) {
        let was_not_owed = |waiter: &Waiter| {
            waiter.victim.as_deref().zip(freed).is_none_or(|(a, b)| !ptr::eq(a, b))
        };
        while let Some((index, _)) = (self.waiters.iter().enumerate())
            .filter(|(_, waiter)| self.may_dial(&waiter.queue, &waiter.keeper.socket))
            .min_by_key(|(_, waiter)| (was_not_owed(waiter), count(&waiter.queue)))
        {
            let waiter = self.waiters.remove(index);
            self.insert(&waiter.queue, waiter.keeper);
            waiter.waker.into_iter().for_each(Waker::wake);
        }
        self.waiters
            .iter_mut()
            .filter(|waiter| !was_not_owed(waiter))
            .for_each(|waiter| waiter.victim = None);
    }

    /// How many sockets `queue` will have once the evictions under way are done.
    pub(super) fn share(&self, queue: &Queue) -> usize {
        let staying = self.of(queue).iter().filter(|keeper| !keeper.socket.is_retiring());
        let owed =
            self.waiters.iter().filter(|it| it.victim.is_some() && ptr::eq(&*it.queue, queue));
        staying.count() + owed.count()
    }

    pub(super) fn needs_victim(&self, waiter: &Waiter) -> bool {
        let is_closing = |victim: &Arc<Keeper>| victim.socket.idle_since().is_some();
        (count(&waiter.queue) >= waiter.queue.limit() || self.count >= self.total)
            && !waiter.victim.as_ref().is_some_and(is_closing)
            && !self.expects_http2(&waiter.queue, &waiter.keeper.socket)
    }

    fn is_claimed(&self, keeper: &Keeper) -> bool {
        keeper.socket.is_retiring()
            && self
                .waiters
                .iter()
                .filter_map(|waiter| waiter.victim.as_deref())
                .any(|victim| ptr::eq(victim, keeper))
    }

    /// The sockets, queue by queue, of which one has to go before `queue` can dial.
    pub(super) fn in_the_way_of<'a>(
        &'a self,
        queue: &Queue,
    ) -> impl Iterator<Item = &'a [Arc<Keeper>]> + use<'a> {
        let own = (count(queue) >= queue.limit()).then(|| self.of(queue));
        let all = own.is_none().then(|| self.places.values().map(Vec::as_slice));
        own.into_iter().chain(all.into_iter().flatten())
    }

    /// Closes the longest idle socket whose place the waiter at `index` deserves.
    pub(super) fn evict_for(&mut self, index: usize) {
        let (waiter, now) = (&self.waiters[index], Moment::now());
        if !self.needs_victim(waiter) {
            return;
        }
        let (share, mut best) = (self.share(&waiter.queue), None);
        for keepers in self.in_the_way_of(&waiter.queue) {
            let mut owner = None;
            for keeper in keepers {
                let Some(since) = keeper.socket.idle_since() else { continue };
                let (queue, theirs) = owner.get_or_insert_with(|| {
                    let queue = keeper.queue();
                    let share = self.share(&queue);
                    (queue, share)
                });
                let idle = now - since;
                let rank = (keeper.socket.is_retiring(), idle);
                let other = Candidate { socket: &keeper.socket, idle, queue, share: *theirs };
                if best.is_none_or(|(best, _)| rank > best)
                    && waiter.outranks(share, &other, now)
                    && !self.is_claimed(keeper)
                {
                    best = Some((rank, keeper));
                }
            }
        }
        if let Some((_, victim)) = best {
            self.claim(index, victim.clone());
        }
    }

    pub(super) fn claim(&mut self, index: usize, victim: Arc<Keeper>) {
        victim.socket.retire(CloseReason::Evicted);
        self.waiters[index].victim = Some(victim);
    }
}
