//! Which sockets count against which route, which dial is next, and which socket makes room.

use std::any::Any;
use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;
use tower_outbound_core::internal::{Call, Handle, Mutex, Socket, SocketStatus};
use tower_outbound_core::{CloseReason, Protocol};

use super::Keeper;
use crate::queue::Queue;

/// How long hyper may take to put a socket that has come free back into its pool. A dial that has
/// waited this long beside an idle socket belongs to a pool that does not have it.
pub(super) const HANDOVER: Duration = Duration::from_millis(10);

/// A socket idle for this long is not part of its route's working set. Closing a busier one for
/// another route would only trade one handshake for another.
const SPARE_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct Ledger {
    /// Whether calls of several queues can use one pool, as with lanes.
    queues_share_pools: bool,
    has_waiters: AtomicBool,
    books: Mutex<Books>,
}

struct Books {
    total: usize,
    count: usize,
    /// Dialling, active and idle sockets, by the address of their queue.
    places: HashMap<usize, Vec<Arc<Keeper>>>,
    waiters: Vec<Waiter>,
}

struct Waiter {
    keeper: Arc<Keeper>,
    queue: Arc<Queue>,
    since: Instant,
    waker: Option<Waker>,
    /// The socket that is closing to make room for this dial.
    victim: Option<Arc<Keeper>>,
}

fn address(queue: &Queue) -> usize {
    ptr::from_ref(queue).addr()
}

fn count(queue: &Queue) -> usize {
    queue.sockets.load(Relaxed)
}

/// A socket that a waiting dial might close.
struct Candidate<'a> {
    socket: &'a Socket,
    idle: Duration,
    queue: &'a Queue,
    /// The [share](Books::share) of that queue.
    share: usize,
}

impl Waiter {
    /// Whether this dial, whose queue has `share`, deserves the place of `other`.
    fn outranks(&self, share: usize, other: &Candidate<'_>, now: Instant) -> bool {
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
    fn of(&self, queue: &Queue) -> &[Arc<Keeper>] {
        self.places.get(&address(queue)).map_or(&[], Vec::as_slice)
    }

    fn insert(&mut self, queue: &Arc<Queue>, keeper: Arc<Keeper>) {
        keeper.charge_to(queue.clone());
        self.places.entry(address(queue)).or_default().push(keeper);
        queue.sockets.fetch_add(1, Relaxed);
        self.count += 1;
    }

    fn extract(&mut self, keeper: &Keeper) -> Option<Arc<Keeper>> {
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

    fn position(&self, keeper: &Keeper) -> Option<usize> {
        self.waiters.iter().position(|waiter| ptr::eq(&*waiter.keeper, keeper))
    }

    /// Whether another dial is about to put an HTTP/2 connection, which serves all, into the pool.
    fn expects_http2(&self, queue: &Queue, dial: &Socket) -> bool {
        queue.speaks_http2.load(Relaxed)
            && self.of(queue).iter().map(|keeper| &keeper.socket).any(|other| {
                let arriving = |opened: Instant| {
                    other.status().1 == Protocol::Http2 && opened.elapsed() < SPARE_AFTER
                };
                other.shares_pool_with(dial)
                    && !other.is_retiring()
                    && other.opened().is_none_or(arriving)
            })
    }

    fn may_dial(&self, queue: &Queue, dial: &Socket) -> bool {
        count(queue) < queue.limit() && self.count < self.total && !self.expects_http2(queue, dial)
    }

    /// Lets waiting dials begin: first the one that `freed` made room for, then the poorest route's.
    fn admit(&mut self, freed: Option<&Keeper>) {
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
    fn share(&self, queue: &Queue) -> usize {
        let staying = self.of(queue).iter().filter(|keeper| !keeper.socket.is_retiring());
        let owed =
            self.waiters.iter().filter(|it| it.victim.is_some() && ptr::eq(&*it.queue, queue));
        staying.count() + owed.count()
    }

    fn needs_victim(&self, waiter: &Waiter) -> bool {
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
    fn in_the_way_of<'a>(
        &'a self,
        queue: &Queue,
    ) -> impl Iterator<Item = &'a [Arc<Keeper>]> + use<'a> {
        let own = (count(queue) >= queue.limit()).then(|| self.of(queue));
        let all = own.is_none().then(|| self.places.values().map(Vec::as_slice));
        own.into_iter().chain(all.into_iter().flatten())
    }

    /// Closes the longest idle socket whose place the waiter at `index` deserves.
    fn evict_for(&mut self, index: usize) {
        let (waiter, now) = (&self.waiters[index], Instant::now());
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
                let idle = now.saturating_duration_since(since);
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

    fn claim(&mut self, index: usize, victim: Arc<Keeper>) {
        victim.socket.retire(CloseReason::Evicted);
        self.waiters[index].victim = Some(victim);
    }
}

impl Ledger {
    pub(crate) fn new(total: Option<usize>, queues_share_pools: bool) -> Self {
        let books = Books {
            total: total.unwrap_or(usize::MAX),
            count: 0,
            places: HashMap::new(),
            waiters: Vec::new(),
        };
        Self { queues_share_pools, has_waiters: AtomicBool::new(false), books: Mutex::new(books) }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = self.books.lock();
        let result = change(&mut books);
        self.has_waiters.store(!books.waiters.is_empty(), Relaxed);
        result
    }

    /// The queue of this ledger's layer in which `call` has its slot.
    pub(super) fn queue_of(&self, call: &Call) -> Option<Arc<Queue>> {
        let owner: Arc<dyn Any + Send + Sync> = call.slot_owner()?;
        let queue = owner.downcast::<Handle<Queue>>().ok()?.0.clone();
        Some(queue).filter(|queue| queue.ledger_address == ptr::from_ref(self).addr())
    }

    /// Gives the dial a place, or else puts it on the waiting list.
    pub(super) fn request(&self, keeper: &Arc<Keeper>) -> bool {
        let queue = keeper.queue();
        self.change(|books| {
            let admitted = books.may_dial(&queue, &keeper.socket);
            if admitted {
                books.insert(&queue, keeper.clone());
            } else {
                let since = Instant::now();
                books.waiters.push(Waiter {
                    keeper: keeper.clone(),
                    queue,
                    since,
                    waker: None,
                    victim: None,
                });
                books.evict_for(books.waiters.len() - 1);
            }
            admitted
        })
    }

    /// Whether a dial that had to wait has its place now.
    pub(super) fn poll_place(&self, keeper: &Keeper, waker: &Waker) -> bool {
        let mut books = self.books.lock();
        let Some(index) = books.position(keeper) else { return true };
        books.waiters[index].waker = Some(waker.clone());
        false
    }

    /// Looks again at what time alone may have changed for a waiting dial.
    pub(super) fn review(&self, keeper: &Keeper) {
        let queue = keeper.queue();
        let in_the_way = self.change(|books| {
            let index = books.position(keeper)?;
            if books.may_dial(&queue, &keeper.socket) {
                books.admit(None);
                return None;
            }
            books.evict_for(index);
            books
                .needs_victim(&books.waiters[index])
                .then(|| books.in_the_way_of(&queue).flatten().cloned().collect::<Vec<_>>())
        });
        for other in in_the_way.into_iter().flatten() {
            let (users, owner) = (other.socket.users(), other.queue());
            // Responses that nobody reads hold sockets just as they hold slots.
            users.iter().for_each(|call| call.read_ahead(owner.config.read_ahead));
            // An HTTP/2 socket may have outlived the calls of the queue that it is charged to.
            if !users
                .iter()
                .any(|call| self.queue_of(call).is_some_and(|it| Arc::ptr_eq(&it, &owner)))
            {
                users.first().into_iter().for_each(|call| self.taken(&other, call));
            }
        }
    }

    /// Forgets a socket, or a dial that gave up waiting.
    pub(super) fn remove(&self, keeper: &Keeper) {
        self.change(|books| match books.position(keeper) {
            Some(index) => drop(books.waiters.remove(index)),
            None => {
                books.extract(keeper);
                books.admit(Some(keeper));
            }
        });
    }

    /// A busy route's sockets pass from call to call and are never seen idle, so the end of a call
    /// is the moment to claim one for a route that is owed it.
    #[inline]
    pub(super) fn released(&self, keeper: &Keeper) {
        if !self.has_waiters.load(Relaxed) || keeper.socket.is_retiring() {
            return;
        }
        let mut books = self.books.lock();
        let poorest = (books.waiters.iter().enumerate())
            .filter(|(_, it)| {
                it.victim.as_ref().is_none_or(|victim| victim.socket.status().1 == Protocol::Http2)
                    && !it.keeper.socket.shares_pool_with(&keeper.socket)
            })
            .filter(|(_, waiter)| books.needs_victim(waiter))
            .min_by_key(|(_, it)| (count(&it.queue) >= it.queue.limit(), count(&it.queue)));
        let Some((index, waiter)) = poorest else { return };
        // Other streams would keep it open, so this is the last resort.
        if keeper.socket.status() == (SocketStatus::Active, Protocol::Http2)
            && waiter.since.elapsed() < 10 * SPARE_AFTER
        {
            return;
        }
        let queue = keeper.queue();
        let other = Candidate {
            socket: &keeper.socket,
            idle: Duration::ZERO,
            queue: &queue,
            share: books.share(&queue),
        };
        if waiter.outranks(books.share(&waiter.queue), &other, Instant::now())
            && let Some(victim) =
                books.of(&queue).iter().find(|it| ptr::eq(&***it, keeper)).cloned()
        {
            books.claim(index, victim);
        }
    }

    /// Charges a socket to the queue whose call has taken it, so that one lane's calls never use up
    /// the sockets of another. If that queue has its full share, it gives a spare one in exchange.
    #[inline]
    pub(super) fn taken(&self, keeper: &Keeper, call: &Call) {
        let user = self.queues_share_pools.then(|| self.queue_of(call)).flatten();
        let Some(user) = user.filter(|user| !Arc::ptr_eq(user, &keeper.queue())) else { return };
        self.change(|books| {
            let owner = keeper.queue();
            if count(&user) >= user.limit() {
                let spares = books.of(&user).iter().map(|other| (other.socket.status().0, other));
                let spare = spares.filter(|(status, _)| *status != SocketStatus::Active);
                let Some((_, spare)) =
                    spare.max_by_key(|(status, _)| *status == SocketStatus::Idle)
                else {
                    return;
                };
                let spare = spare.clone();
                books.extract(&spare).into_iter().for_each(|spare| books.insert(&owner, spare));
            }
            books.extract(keeper).into_iter().for_each(|keeper| books.insert(&user, keeper));
            books.admit(None);
        });
    }

    /// Retires sockets beyond a limit that has shrunk: idle ones, and the one just `released`.
    pub(super) fn trim(&self, queue: &Queue, released: Option<&Arc<Socket>>) {
        let books = self.books.lock();
        let staying = || {
            books
                .of(queue)
                .iter()
                .map(|keeper| &keeper.socket)
                .filter(|socket| !socket.is_retiring())
        };
        let excess = staying().count().saturating_sub(queue.limit());
        let idle = staying().filter(|socket| socket.idle_since().is_some());
        let released = released.into_iter().filter(|socket| !socket.is_retiring());
        idle.chain(released).take(excess).for_each(|socket| socket.retire(CloseReason::Evicted));
    }

    pub(crate) fn follow_limit(&self, queue: &Queue) {
        self.trim(queue, None);
        self.change(|books| books.admit(None));
    }

    /// The pool hands out its freshest socket, so if that one was dead the others are too.
    pub(super) fn retire_idle_siblings(&self, queue: &Queue, dead: &Socket) {
        for socket in self.books.lock().of(queue).iter().map(|keeper| &keeper.socket) {
            if socket.shares_pool_with(dead)
                && !ptr::eq(&**socket, dead)
                && socket.idle_since().is_some()
            {
                socket.retire(CloseReason::Stale);
            }
        }
    }
}
