//! The list through which a call in progress can be found: by its timer, by a queue that waits for
//! its slot, and by a snapshot.
//!
//! Nearly every call ends before anybody looks. So it is entered in a slab of its thread, and
//! gets an alarm of its own or becomes known to its queue only if it is still there when they ask.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use slab::Slab;
use thread_local::ThreadLocal;
use tokio::runtime::{Handle, Id};

use super::Call;
use crate::alarm::{Alarm, AlarmGuard, set_alarm};
use crate::surge::remove_and_shrink;
use crate::time::Moment;

/// A sweep is set no further ahead, so that its task can end soon after the last call.
const SWEEP_WITHIN: Duration = Duration::from_secs(1);

static ROSTERS: ThreadLocal<Roster> = ThreadLocal::new();

/// No record is locked or dropped under this lock. It is std's even under the model checker, whose
/// locks cannot outlive one execution.
#[derive(Default)]
#[repr(align(64))]
struct Roster(Mutex<Lists>);

#[derive(Default)]
struct Lists {
    /// Each call with the time when it expires.
    young: Slab<(Call, Option<Moment>)>,
    /// By the epoch and key that each had while young.
    old: BTreeMap<(u64, usize), (Call, Option<AlarmGuard>)>,
    epoch: u64,
    /// The calls of earlier epochs have been made known to their queues.
    introduced: u64,
    /// Rings before any young call expires, on the runtime that they were made on.
    sweep: Option<(Id, AlarmGuard)>,
    /// Calls whose runtime has shut down, to be told once the lock is free.
    orphans: Vec<Call>,
}

/// Takes a call off the list when dropped.
pub(super) struct Listing {
    roster: &'static Roster,
    epoch: u64,
    key: usize,
}

impl Roster {
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Lists> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Lists) -> T) -> T {
        let mut lists = self.lock();
        let result = change(&mut lists);
        let orphans = mem::take(&mut lists.orphans);
        drop(lists);
        orphans.iter().for_each(Call::orphaned);
        result
    }

    /// Locks the lists, with a sweep set for `due` or sooner. `None` without a running runtime.
    #[inline]
    fn lock_swept_by(&'static self, due: Moment) -> Option<MutexGuard<'static, Lists>> {
        let runtime = Handle::try_current().ok()?.id();
        loop {
            let lists = self.lock();
            if lists.sweep.as_ref().is_some_and(|(id, sweep)| *id == runtime && sweep.at() <= due) {
                return Some(lists);
            }
            drop(lists);
            self.set_sweep(runtime, due)?;
        }
    }

    #[cold]
    fn set_sweep(&'static self, runtime: Id, due: Moment) -> Option<()> {
        let at = due.min(Moment::now() + SWEEP_WITHIN);
        self.change(|lists| {
            if lists.sweep.as_ref().is_some_and(|(id, _)| *id != runtime) {
                lists.age();
            }
            lists.sweep = Some((runtime, set_alarm(at, Arc::new(self))?));
            Some(())
        })
    }

    fn sweep(&self) {
        self.change(|lists| {
            lists.age();
            lists.sweep = None;
        });
    }
}

impl Alarm for &'static Roster {
    fn ring(self: Arc<Self>, _: Moment) {
        self.sweep();
    }

    fn orphaned(&self) {
        self.sweep();
    }
}

impl Lists {
    /// Makes the young calls old, and gives each its own alarm.
    fn age(&mut self) {
        for (key, (call, due)) in mem::take(&mut self.young) {
            let sweep = self.sweep.as_ref().map(|(_, sweep)| sweep);
            let alarm = due.and_then(|due| sweep?.set_beside(due, Arc::new(call.clone())));
            if due.is_some() && alarm.is_none() {
                self.orphans.push(call.clone());
            }
            self.old.insert((self.epoch, key), (call, alarm));
        }
        self.epoch += 1;
    }
}

impl Drop for Listing {
    #[inline]
    fn drop(&mut self) {
        let mut lists = self.roster.lock();
        if self.epoch == lists.epoch {
            let entry = remove_and_shrink(&mut lists.young, self.key);
            drop((lists, entry));
        } else {
            let entry = lists.old.remove(&(self.epoch, self.key));
            drop((lists, entry));
        }
    }
}

impl Call {
    /// Lists the call until it ends. If it has an expiry, that ends it whether or not anybody polls.
    ///
    /// A call that is listed already stays where it is, with its timer, unless it has a `new_deadline`.
    #[inline]
    pub(super) fn enlist(&mut self, new_deadline: bool) {
        if self.is_over() {
            return;
        }
        let (expires, listed) = self.edit(|state| {
            let listed = state.listing.as_ref().map(|listing| (listing.roster, listing.epoch));
            (state.expiry.map(|(expiry, _)| expiry.at), listed.filter(|_| !new_deadline))
        });
        if let Some((roster, epoch)) = listed {
            // It may have been introduced before it had a slot.
            if epoch < roster.lock().introduced {
                self.introduce();
            }
            return;
        }
        let roster = ROSTERS.get_or_default();
        let (mut lists, due) = match expires.and_then(|due| roster.lock_swept_by(due)) {
            Some(lists) => (lists, expires),
            None => {
                self.set_alarm_lost(expires.is_some());
                (roster.lock(), None)
            }
        };
        let listing = Listing { roster, epoch: lists.epoch, key: lists.young.vacant_key() };
        if let Some(state) = self.unshared() {
            state.listing = Some(listing);
            lists.young.insert((self.clone(), due));
            return;
        }
        lists.young.insert((self.clone(), due));
        drop(lists);
        let mut state = self.0.state.lock();
        let needless =
            if state.ending.is_some() { Some(listing) } else { state.listing.replace(listing) };
        drop((state, needless));
    }

    /// Every listed call of this process.
    pub fn listed() -> Vec<Self> {
        let mut calls = Vec::new();
        for roster in &ROSTERS {
            let lists = roster.lock();
            calls.extend(lists.young.iter().map(|(_, (call, _))| call.clone()));
            calls.extend(lists.old.values().map(|(call, _)| call.clone()));
        }
        calls
    }

    /// Makes each call that holds a slot without a ticket known to its queue. No call is looked at twice.
    pub fn introduce_all() {
        for roster in &ROSTERS {
            let calls: Vec<_> = roster.change(|lists| {
                lists.age();
                let since = mem::replace(&mut lists.introduced, lists.epoch);
                lists.old.range((since, 0)..).map(|(_, (call, _))| call.clone()).collect()
            });
            calls.iter().for_each(Self::introduce);
        }
    }
}
