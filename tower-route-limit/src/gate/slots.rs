//! Who holds a slot, who waits, and who is next. A state machine with no I/O.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use slab::Slab;
use tokio::time::Instant;
use tower_outbound_core::ErrorKind;
use tower_outbound_core::internal::{Call, ExchangeEnd};

use super::list::{List, Node};
use crate::adaptive::Controller;
use crate::config::QueueConfig;
use crate::shed::Shedder;
use crate::{Fairness, Usage};

/// How many holders an error message looks through for an unread response.
const HOLDERS_INSPECTED: usize = 8;

/// Storage beyond this is given back once nothing uses it.
const KEPT_CAPACITY: usize = 256;

pub(super) struct Slots {
    tickets: Slab<Node<Ticket>>,
    lines: Slab<Line>,
    /// Oldest first. Those not yet asked to read ahead are at the end.
    holders: List,
    total: usize,
    waiting: usize,
    /// Lines that have a waiter and room for it, in the order in which they get the total's slots.
    turns: VecDeque<usize>,
    /// Unfair lines with a free slot that only a woken waiter knows of.
    unclaimed: Vec<usize>,
}

/// The slots and the queue of one lane of one route.
struct Line {
    limit: usize,
    configured_limit: usize,
    in_use: usize,
    waiters: List,
    max_queue: usize,
    fairness: Fairness,
    read_ahead: u32,
    has_turn: bool,
    /// Waiters that were woken in this `round` and have not come yet.
    woken: usize,
    round: u32,
    shedder: Option<Shedder>,
    adaptive: Option<Box<Controller>>,
}

struct Ticket {
    call: Call,
    line: usize,
    status: Status,
}

enum Status {
    Waiting { waker: Option<Waker>, woken_in: Option<u32> },
    Holding { claimed: bool, reads_ahead: bool },
}

pub(crate) enum Entry {
    Holding(usize),
    Waiting(usize),
    Refused(ErrorKind),
}

pub(crate) enum Turn {
    Granted,
    Waiting {
        shed_at: Option<Instant>,
    },
    /// The call ended, and its record gave the ticket back.
    Withdrawn,
}

pub(crate) struct Inspection {
    pub(crate) usage: Usage,
    pub(crate) full_total: Option<usize>,
    pub(crate) oldest_holders: Vec<Call>,
}

/// Wakers to call once the lock is free. There is rarely more than one.
#[derive(Default)]
pub(super) struct Wakeups(Option<Waker>, Vec<Waker>);

impl Wakeups {
    fn push(&mut self, waker: Option<Waker>) {
        if self.0.is_none() {
            self.0 = waker;
        } else {
            self.1.extend(waker);
        }
    }

    #[inline]
    pub(super) fn wake(self) {
        if let Some(first) = self.0 {
            first.wake();
            self.1.into_iter().for_each(Waker::wake);
        }
    }
}

impl Line {
    fn free(&self) -> usize {
        self.limit.saturating_sub(self.in_use)
    }

    fn shed_at(&mut self, call: &Call) -> Option<Instant> {
        self.shedder.as_mut()?.give_up_at(call.budget()?.head_by)
    }
}

impl Slots {
    pub(super) fn new(total: usize) -> Self {
        Self {
            tickets: Slab::new(),
            lines: Slab::with_capacity(1),
            holders: List::EMPTY,
            total,
            waiting: 0,
            turns: VecDeque::new(),
            unclaimed: Vec::new(),
        }
    }

    pub(super) fn add_line(&mut self, config: &QueueConfig) -> (usize, usize) {
        let adaptive =
            config.adaptive.map(|bounds| Box::new(Controller::new(bounds, config.limit)));
        let limit = adaptive.as_ref().map_or(config.limit, |controller| controller.limit());
        let line = Line {
            limit,
            configured_limit: config.limit,
            in_use: 0,
            waiters: List::EMPTY,
            max_queue: config.max_queue,
            fairness: config.fairness,
            read_ahead: config.read_ahead,
            has_turn: false,
            woken: 0,
            round: 0,
            shedder: config.shed.then(Shedder::default),
            adaptive,
        };
        (self.lines.insert(line), limit)
    }

    pub(super) fn remove_line(&mut self, id: usize) {
        if self.lines.remove(id).has_turn {
            self.turns.retain(|other| *other != id);
        }
        self.unclaimed.retain(|other| *other != id);
    }

    #[inline]
    fn has_room(&self, id: usize) -> bool {
        self.lines[id].free() > 0 && self.holders.len() < self.total
    }

    /// A fair line hands each free slot to a waiter at once, so if it has room nobody is waiting.
    #[inline]
    pub(super) fn enter(&mut self, id: usize, call: &Call) -> Entry {
        if !self.has_room(id) {
            return self.enqueue(id, call);
        }
        let status = Status::Holding { claimed: true, reads_ahead: false };
        let key = self.tickets.insert(Node::new(Ticket { call: call.clone(), line: id, status }));
        self.hold(id, key);
        Entry::Holding(key)
    }

    #[inline]
    fn hold(&mut self, id: usize, key: usize) {
        self.lines[id].in_use += 1;
        self.holders.push(&mut self.tickets, key);
        if self.waiting > 0 {
            self.ask_holders_to_read_ahead();
        }
    }

    fn enqueue(&mut self, id: usize, call: &Call) -> Entry {
        let line = &mut self.lines[id];
        if line.waiters.len() >= line.max_queue || call.is_hedge() {
            return Entry::Refused(ErrorKind::QueueFull);
        }
        if let (Some(shedder), Some(budget)) = (&mut line.shedder, call.budget()) {
            let now = Instant::now();
            shedder.saturated(now, budget.head_by.length);
            if line.shed_at(call).is_some_and(|at| at <= now) {
                return Entry::Refused(ErrorKind::Shed);
            }
        }
        let status = Status::Waiting { waker: None, woken_in: None };
        let key = self.tickets.insert(Node::new(Ticket { call: call.clone(), line: id, status }));
        line.waiters.push(&mut self.tickets, key);
        self.waiting += 1;
        self.offer_turn(id);
        self.ask_holders_to_read_ahead();
        Entry::Waiting(key)
    }

    fn ask_holders_to_read_ahead(&mut self) {
        let mut next = self.holders.last();
        while let Some(key) = next {
            next = List::before(&self.tickets, key);
            let ticket = &mut self.tickets[key].value;
            let Status::Holding { reads_ahead: asked @ false, .. } = &mut ticket.status else {
                break;
            };
            *asked = true;
            ticket.call.read_ahead(self.lines[ticket.line].read_ahead);
        }
    }

    pub(super) fn poll_turn(&mut self, key: usize, call: &Call, waker: &Waker) -> Turn {
        let Some(Node { value: ticket, .. }) =
            self.tickets.get_mut(key).filter(|node| node.value.call.is(call))
        else {
            return Turn::Withdrawn;
        };
        let (id, line) = (ticket.line, &mut self.lines[ticket.line]);
        match &mut ticket.status {
            Status::Holding { claimed, .. } => *claimed = true,
            Status::Waiting { .. } if line.free() > 0 && self.holders.len() < self.total => {
                self.grant(id, key, true);
            }
            Status::Waiting { waker: known, woken_in } => {
                line.woken -= usize::from(woken_in.take() == Some(line.round));
                if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
                    *known = Some(waker.clone());
                }
                let shed_at = line.shed_at(call);
                self.offer_turn(id);
                return Turn::Waiting { shed_at };
            }
        }
        Turn::Granted
    }

    /// Takes `key` out of its queue, leaving it in `status`. Returns its waker.
    fn dequeue(&mut self, id: usize, key: usize, status: Status) -> Option<Waker> {
        let line = &mut self.lines[id];
        line.waiters.remove(&mut self.tickets, key);
        self.waiting -= 1;
        match mem::replace(&mut self.tickets[key].value.status, status) {
            Status::Waiting { waker, woken_in } => {
                line.woken -= usize::from(woken_in == Some(line.round));
                waker
            }
            Status::Holding { .. } => None,
        }
    }

    fn grant(&mut self, id: usize, key: usize, claimed: bool) -> Option<Waker> {
        let waker = self.dequeue(id, key, Status::Holding { claimed, reads_ahead: false });
        self.hold(id, key);
        waker
    }

    /// Gives back a slot or a place in the queue. Returns the call, to be dropped outside the lock.
    #[inline]
    pub(super) fn leave(
        &mut self,
        key: usize,
        end: &ExchangeEnd,
        limit: &AtomicUsize,
        wakeups: &mut Wakeups,
    ) -> Call {
        let ticket = &self.tickets[key].value;
        let id = ticket.line;
        let line = &mut self.lines[id];
        if let Status::Holding { claimed, .. } = ticket.status {
            if let (true, Some(now)) = (claimed, end.now) {
                let budget = ticket.call.budget();
                if let (Some(shedder), Some(budget)) = (&mut line.shedder, budget) {
                    shedder.record(end, budget);
                    if line.waiters.len() > 0 {
                        shedder.still_saturated(now);
                    }
                }
                if let Some(new) = line.adaptive.as_mut().and_then(|it| it.record(end, line.in_use))
                {
                    line.limit = new;
                    limit.store(new, Relaxed);
                }
            }
            line.in_use -= 1;
            self.holders.remove(&mut self.tickets, key);
        } else {
            self.dequeue(id, key, Status::Holding { claimed: false, reads_ahead: false });
        }
        let call = self.tickets.remove(key).value.call;
        if self.waiting > 0 {
            self.offer_turn(id);
            self.dispatch(wakeups);
        } else if self.tickets.capacity() > KEPT_CAPACITY && self.tickets.is_empty() {
            self.tickets = Slab::new();
        }
        call
    }

    fn offer_turn(&mut self, id: usize) {
        let line = &mut self.lines[id];
        if line.waiters.len() > 0 && line.free() > 0 && !mem::replace(&mut line.has_turn, true) {
            self.turns.push_back(id);
        }
    }

    /// Passes free slots on, one to each line in turn.
    fn dispatch(&mut self, wakeups: &mut Wakeups) {
        while self.holders.len() < self.total
            && let Some(id) = self.turns.pop_front()
        {
            let line = &mut self.lines[id];
            line.has_turn = false;
            let Some(first) = line.waiters.first().filter(|_| line.free() > 0) else { continue };
            // The total's last slot is never up for grabs, or one busy route could keep it.
            if line.fairness == Fairness::Fair || self.holders.len() + 1 == self.total {
                wakeups.push(self.grant(id, first, false));
                self.offer_turn(id);
            } else {
                self.invite(id, wakeups);
            }
        }
    }

    /// Wakes a waiter for each free slot of an unfair line, and keeps the slots free for all.
    fn invite(&mut self, id: usize, wakeups: &mut Wakeups) {
        let line = &mut self.lines[id];
        let mut next = line.waiters.first().filter(|_| line.woken < line.free());
        let mut all_woken = false;
        while let Some(key) = next.filter(|_| line.woken < line.free()) {
            next = List::after(&self.tickets, key);
            all_woken = next.is_none();
            if let Status::Waiting { waker, woken_in: woken_in @ None } =
                &mut self.tickets[key].value.status
            {
                *woken_in = Some(line.round);
                line.woken += 1;
                wakeups.push(waker.take());
            }
        }
        if !all_woken && !self.unclaimed.contains(&id) {
            self.unclaimed.push(id);
        }
    }

    #[inline]
    pub(super) fn has_unclaimed(&self) -> bool {
        !self.unclaimed.is_empty()
    }

    /// Stops counting on the waiters woken so far: their futures may never be polled again.
    pub(super) fn nudge(&mut self, wakeups: &mut Wakeups) {
        for id in mem::take(&mut self.unclaimed) {
            let line = &mut self.lines[id];
            (line.round, line.woken) = (line.round.wrapping_add(1), 0);
            self.offer_turn(id);
        }
        self.dispatch(wakeups);
    }

    /// Returns the limit now in force.
    pub(super) fn set_limit(&mut self, id: usize, limit: usize, wakeups: &mut Wakeups) -> usize {
        let line = &mut self.lines[id];
        if mem::replace(&mut line.configured_limit, limit) != limit {
            line.limit =
                line.adaptive.as_mut().map_or(limit, |controller| controller.restart(limit));
        }
        self.offer_turn(id);
        self.dispatch(wakeups);
        self.lines[id].limit
    }

    pub(super) fn set_total(&mut self, total: usize, wakeups: &mut Wakeups) {
        self.total = total;
        self.dispatch(wakeups);
    }

    pub(super) fn adapted_lately(&self, id: usize) -> bool {
        self.lines[id].adaptive.as_ref().is_some_and(|controller| controller.adapted_lately())
    }

    pub(super) fn inspect(&self, id: usize) -> Inspection {
        let line = &self.lines[id];
        let total_is_full = self.holders.len() >= self.total;
        let holders =
            std::iter::successors(self.holders.first(), |key| List::after(&self.tickets, *key));
        Inspection {
            usage: Usage {
                limit: line.limit,
                in_use: line.in_use,
                waiting: line.waiters.len(),
                sockets: 0,
            },
            full_total: total_is_full.then_some(self.total),
            oldest_holders: (holders.take(HOLDERS_INSPECTED).map(|key| &self.tickets[key].value))
                .filter(|ticket| total_is_full || ticket.line == id)
                .map(|ticket| ticket.call.clone())
                .collect(),
        }
    }
}
