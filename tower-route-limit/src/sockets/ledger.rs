//! The lock around the books, and what each event in a socket's life does to them.

use std::any::Any;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use tower_outbound_core::internal::{Call, Moment, Mutex, Socket, SocketStatus};
use tower_outbound_core::{CloseReason, Protocol};

use super::Keeper;
use super::books::{Books, Candidate, SPARE_AFTER, Waiter, count};
use crate::queue::Queue;

pub(crate) struct Ledger {
    /// Whether calls of several queues can use one pool, as with lanes.
    queues_share_pools: bool,
    has_waiters: AtomicBool,
    books: Mutex<Books>,
}

impl Ledger {
    pub(crate) fn new(total: Option<usize>, queues_share_pools: bool) -> Self {
        let books = Books::new(total);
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
        let queue = owner.downcast::<Queue>().ok()?;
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
                let since = Moment::now();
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
        if waiter.outranks(books.share(&waiter.queue), &other, Moment::now())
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
