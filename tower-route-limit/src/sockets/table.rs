//! Which sockets count against which route, which dial is next, and which socket makes room.
//!
//! A socket goes from idle to active and back without this table's lock. So the lists of idle
//! sockets may be out of date, and whoever needs one puts the front of a list right.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::Duration;

use tower_outbound_connect::CloseReason;
use tower_outbound_connect::internal::Socket;
use tower_outbound_core::kit::Moment;

use crate::route::RouteLimits;

/// How long a pool may take to get back a socket that has come free. A dial that has waited this
/// long beside an idle socket belongs to a pool that does not have it.
pub(super) const HANDOVER: Duration = Duration::from_millis(10);

/// A socket idle for this long is not part of its route's working set. Closing a busier one for
/// another route would only trade one handshake for another.
pub(super) const SPARE_AFTER: Duration = Duration::from_millis(100);

type SocketId = u64;
type RouteId = usize;

pub(super) fn id_of(route: &Arc<RouteLimits>) -> RouteId {
    Arc::as_ptr(route).addr()
}

#[derive(Default)]
pub(super) struct SocketTable {
    total: Option<usize>,
    held: usize,
    pub(super) waiting: usize,
    sockets: HashMap<SocketId, Entry>,
    routes: HashMap<RouteId, RouteSockets>,
    idle: BTreeSet<(Moment, SocketId)>,
    http2: BTreeSet<SocketId>,
    /// Routes whose next dial waits only for the total: by their share, and then by that dial.
    next: BTreeSet<(usize, SocketId, RouteId)>,
    pub(super) wakeups: Vec<Waker>,
}

struct RouteSockets {
    limits: Arc<RouteLimits>,
    held: BTreeSet<SocketId>,
    waiting: BTreeSet<SocketId>,
    idle: BTreeSet<(Moment, SocketId)>,
    /// Its dials for which a socket is closing, and its sockets that are closing for a dial.
    inheriting: usize,
    leaving: usize,
    in_next: Option<(usize, SocketId, RouteId)>,
}

struct Entry {
    socket: Arc<Socket>,
    route: RouteId,
    since: Moment,
    waker: Option<Waker>,
    /// Its key in the idle lists, and the flag that tells its observer so.
    listed: (Option<Moment>, Arc<AtomicBool>),
    /// For a dial the socket that closes for it, and for that socket the dial.
    partner: Option<SocketId>,
}

impl RouteSockets {
    fn has_room(&self) -> bool {
        self.held.len() + self.inheriting < self.limits.socket_cap()
    }

    /// How many sockets it will have once the evictions under way are done.
    fn share(&self) -> usize {
        self.held.len() + self.inheriting - self.leaving
    }
}

impl SocketTable {
    pub(super) fn new(total: Option<usize>) -> Self {
        Self { total, ..Self::default() }
    }

    fn has_room(&self) -> bool {
        self.total.is_none_or(|total| self.held < total)
    }

    /// Changes a route, and keeps what depends on it up to date.
    fn change(&mut self, id: RouteId, change: impl FnOnce(&mut RouteSockets)) {
        let Some(route) = self.routes.get_mut(&id) else { return };
        (self.held, self.waiting) =
            (self.held - route.held.len(), self.waiting - route.waiting.len());
        change(route);
        (self.held, self.waiting) =
            (self.held + route.held.len(), self.waiting + route.waiting.len());
        route.limits.sockets.store(route.held.len(), Relaxed);
        let key =
            route.waiting.first().filter(|_| route.has_room()).map(|it| (route.share(), *it, id));
        if let Some(earlier) = std::mem::replace(&mut route.in_next, key) {
            self.next.remove(&earlier);
        }
        self.next.extend(key);
        if route.held.len() + route.waiting.len() + route.inheriting == 0 {
            self.routes.remove(&id);
        }
    }

    fn add_route(&mut self, limits: &Arc<RouteLimits>) -> RouteId {
        self.routes.entry(id_of(limits)).or_insert_with(|| RouteSockets {
            limits: limits.clone(),
            held: BTreeSet::new(),
            waiting: BTreeSet::new(),
            idle: BTreeSet::new(),
            inheriting: 0,
            leaving: 0,
            in_next: None,
        });
        id_of(limits)
    }

    /// Gives a dial a place, or puts it on the waiting list.
    pub(super) fn request(
        &mut self,
        socket: &Arc<Socket>,
        route: &Arc<RouteLimits>,
        listed: Arc<AtomicBool>,
    ) {
        let (route, since) = (self.add_route(route), Moment::now());
        let entry = Entry {
            socket: socket.clone(),
            route,
            since,
            waker: None,
            listed: (None, listed),
            partner: None,
        };
        self.sockets.insert(socket.id, entry);
        self.change(route, |route| _ = route.waiting.insert(socket.id));
        self.admit();
        self.make_room_for(socket.id);
    }

    /// Whether the dial has its place. If not, `waker` is woken when it does.
    pub(super) fn poll_place(&mut self, id: SocketId, waker: &Waker) -> bool {
        let entry =
            self.sockets.get_mut(&id).filter(|it| !self.routes[&it.route].held.contains(&id));
        entry.map(|entry| entry.waker = Some(waker.clone())).is_none()
    }

    /// Lets waiting dials begin, the poorest route's first.
    fn admit(&mut self) {
        while let Some(&(_, dial, _)) = self.next.first().filter(|_| self.has_room()) {
            self.let_in(dial);
        }
    }

    fn let_in(&mut self, dial: SocketId) {
        let entry = self.sockets.get_mut(&dial).expect("a waiting dial");
        self.wakeups.extend(entry.waker.take());
        let route = entry.route;
        self.change(route, |route| {
            route.waiting.remove(&dial);
            route.held.insert(dial);
        });
    }

    /// Undoes the pairing of `id`, and puts the dial back on its waiting list. Returns the partner.
    fn unpair(&mut self, id: SocketId) -> Option<SocketId> {
        let partner = self.sockets.get_mut(&id)?.partner.take()?;
        self.sockets.get_mut(&partner)?.partner = None;
        for id in [id, partner] {
            self.change(self.sockets[&id].route, |route| match route.held.contains(&id) {
                true => route.leaving -= 1,
                false => (route.inheriting, _) = (route.inheriting - 1, route.waiting.insert(id)),
            });
        }
        Some(partner)
    }

    /// Forgets a socket, or a dial that gave up waiting.
    pub(super) fn remove(&mut self, id: SocketId) {
        let partner = self.unpair(id);
        self.unlist(id);
        self.http2.remove(&id);
        let Some(entry) = self.sockets.remove(&id) else { return };
        self.change(entry.route, |route| _ = (route.held.remove(&id), route.waiting.remove(&id)));
        if let Some(heir) = partner.filter(|it| self.is_waiting(*it) && self.has_room())
            && self.routes[&self.sockets[&heir].route].has_room()
        {
            self.let_in(heir);
        }
        self.admit();
    }

    fn is_waiting(&self, id: SocketId) -> bool {
        self.sockets.get(&id).is_some_and(|entry| self.routes[&entry.route].waiting.contains(&id))
    }

    /// Notes that a socket may be idle since `since`.
    pub(super) fn list(&mut self, id: SocketId, since: Moment) {
        self.unlist(id);
        let Some(entry) = self.sockets.get_mut(&id).filter(|it| it.partner.is_none()) else {
            return;
        };
        entry.listed.0 = Some(since);
        entry.listed.1.store(true, SeqCst);
        self.idle.insert((since, id));
        self.routes.entry(entry.route).and_modify(|route| _ = route.idle.insert((since, id)));
    }

    fn unlist(&mut self, id: SocketId) {
        let Some(entry) = self.sockets.get_mut(&id) else { return };
        let Some(since) = entry.listed.0.take() else { return };
        entry.listed.1.store(false, SeqCst);
        self.idle.remove(&(since, id));
        self.routes.entry(entry.route).and_modify(|route| _ = route.idle.remove(&(since, id)));
    }

    /// The socket that has been idle longest, of one route or of all.
    fn longest_idle(&mut self, route: Option<RouteId>) -> Option<(SocketId, Moment)> {
        loop {
            let list = route.map_or(Some(&self.idle), |id| Some(&self.routes.get(&id)?.idle))?;
            let (listed_since, id) = *list.first()?;
            // Unlisted first, so that a socket which falls idle just now is listed again.
            self.unlist(id);
            if let Some(since) = self.sockets[&id].socket.idle_since() {
                self.list(id, since);
                if since <= listed_since {
                    return Some((id, since));
                }
            }
        }
    }

    /// Retires the socket that has been idle longest, unless that is closing already.
    pub(super) fn close_longest_idle(&mut self, route: Option<RouteId>) -> bool {
        while let Some((id, _)) = self.longest_idle(route) {
            self.unlist(id);
            if !self.sockets[&id].socket.is_retiring() {
                self.sockets[&id].socket.retire(CloseReason::Evicted);
                return true;
            }
        }
        false
    }

    /// Closes the longest idle socket in the way of `dial`, if the dial deserves its place.
    fn make_room_for(&mut self, dial: SocketId) {
        if self.is_waiting(dial) {
            let own = Some(self.sockets[&dial].route).filter(|id| !self.routes[id].has_room());
            if let Some((victim, since)) = self.longest_idle(own) {
                self.evict_if_deserved(victim, since.elapsed(), dial);
            }
        }
    }

    fn evict_if_deserved(&mut self, victim: SocketId, idle: Duration, dial: SocketId) {
        let (theirs, ours) = (&self.sockets[&victim], &self.sockets[&dial]);
        let [their_share, our_share] = [theirs, ours].map(|it| self.routes[&it.route].share());
        let is_deserved = match theirs.socket.shares_pool_with(&ours.socket) {
            _ if theirs.socket.is_retiring() => true,
            true => idle >= HANDOVER && ours.since.elapsed() >= HANDOVER,
            false => {
                theirs.route == ours.route
                    || our_share == 0
                    || their_share > our_share + 1
                    || idle >= SPARE_AFTER
            }
        };
        if is_deserved && theirs.partner.is_none() {
            theirs.socket.retire(CloseReason::Evicted);
            let (their_route, our_route) = (theirs.route, ours.route);
            self.unlist(victim);
            for (id, partner) in [(victim, dial), (dial, victim)] {
                self.sockets.entry(id).and_modify(|entry| entry.partner = Some(partner));
            }
            self.change(their_route, |route| route.leaving += 1);
            self.change(our_route, |route| {
                (route.inheriting, _) = (route.inheriting + 1, route.waiting.remove(&dial))
            });
        }
    }

    /// A busy route's sockets pass from call to call and are never seen idle for long, so the end of
    /// a call is the moment to claim one for a dial that is owed it.
    pub(super) fn released(&mut self, id: SocketId) {
        let Some(entry) = self.sockets.get(&id) else { return };
        let (route_id, route) = (entry.route, &self.routes[&entry.route]);
        let poorest = self.next.first().map(|(_, dial, _)| *dial);
        for dial in [poorest, route.waiting.first().copied()].into_iter().flatten() {
            if self.is_waiting(dial) {
                self.evict_if_deserved(id, Duration::ZERO, dial);
            }
        }
        self.trim(route_id);
    }

    /// Looks again at what time alone may have changed for a waiting dial. Returns the socket that
    /// was to close for it and has not.
    pub(super) fn review(&mut self, dial: SocketId) -> Option<Arc<Socket>> {
        let entry = self.sockets.get(&dial)?;
        let (route, victim) =
            (entry.route, entry.partner.map(|it| self.sockets[&it].socket.clone()));
        // A call took it at the last moment.
        if victim.as_ref().is_some_and(|victim| victim.idle_since().is_none()) {
            self.unpair(dial);
        }
        self.change(route, |_| {});
        self.admit();
        self.make_room_for(dial);
        victim
    }

    pub(super) fn set_http2(&mut self, id: SocketId, is_http2: bool) {
        if is_http2 && self.sockets.contains_key(&id) {
            self.http2.insert(id);
        }
    }

    /// The last resort for a route that has no socket: an HTTP/2 connection that is never idle.
    pub(super) fn drain_one_for(&mut self, dial: SocketId) {
        let is_starved =
            self.is_waiting(dial) && self.routes[&self.sockets[&dial].route].share() == 0;
        if is_starved && let Some(id) = self.http2.pop_first() {
            self.sockets[&id].socket.retire(CloseReason::Evicted);
        }
    }

    /// Retires idle sockets beyond a cap that has shrunk, or lets in dials under one that has grown.
    pub(super) fn trim(&mut self, id: RouteId) {
        let Some(route) = self.routes.get(&id) else { return };
        let cap = route.limits.socket_cap();
        if route.held.len() > cap {
            let staying =
                route.held.iter().filter(|id| !self.sockets[id].socket.is_retiring()).count();
            _ = (cap..staying).all(|_| self.close_longest_idle(Some(id)));
        }
        self.change(id, |_| {});
        self.admit();
    }

    /// Counts a socket against the route whose call has taken it.
    pub(super) fn transfer(&mut self, id: SocketId, to: &Arc<RouteLimits>) {
        let movable =
            self.sockets.get(&id).filter(|it| it.route != id_of(to) && it.partner.is_none());
        let Some(from) = movable.map(|entry| entry.route) else { return };
        self.unlist(id);
        let to = self.add_route(to);
        self.sockets.entry(id).and_modify(|entry| entry.route = to);
        self.change(to, |route| _ = route.held.insert(id));
        self.change(from, |route| _ = route.held.remove(&id));
        self.trim(to);
    }

    pub(super) fn sockets_of(&self, route: RouteId) -> Vec<Arc<Socket>> {
        let held = self.routes.get(&route).into_iter().flat_map(|route| &route.held);
        held.map(|id| self.sockets[id].socket.clone()).collect()
    }

    pub(super) fn routes_with_sockets(&self) -> Vec<Arc<RouteLimits>> {
        self.routes.values().filter(|it| !it.held.is_empty()).map(|it| it.limits.clone()).collect()
    }
}
