//! Timers that ring without anybody polling, and cost almost nothing when cancelled early.
//!
//! Nearly every call ends long before its deadline. An alarm therefore starts in an unordered
//! slab, and is sorted only if it is still there when the watcher task next wakes. Each thread
//! has its own list and task, and the task ends a second after its last alarm.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use slab::Slab;
use tokio::runtime::{Handle, Id};
use tokio::time::Sleep;

use crate::sync::Mutex;
use crate::time::Moment;

const LINGER: Duration = Duration::from_secs(1);

/// Something to notify at a set time.
pub trait Alarm: Send + Sync {
    /// The time has come.
    fn ring(self: Arc<Self>, now: Moment);

    /// The runtime shut down first, so the alarm will never ring.
    fn orphaned(&self) {}
}

type Target = Arc<dyn Alarm>;
type List = Arc<Mutex<Alarms>>;

struct Alarms {
    young: Slab<(Moment, Target)>,
    sorted: BTreeMap<(Moment, u64, usize), Target>,
    /// Counts the sweeps; an alarm set in an earlier epoch has moved to `sorted`.
    epoch: u64,
    next_sweep: Moment,
    set_since_sweep: bool,
    watcher: Option<Waker>,
    closed: bool,
}

thread_local! {
    static LOCAL: RefCell<Option<(Id, List)>> = const { RefCell::new(None) };
}

/// Rings `target` at `at`, unless the guard is dropped first. `None` outside a tokio runtime.
pub fn set_alarm(at: Moment, target: Target) -> Option<AlarmGuard> {
    let runtime = Handle::try_current().ok()?;
    let id = runtime.id();
    let known = LOCAL.try_with(|local| match &*local.borrow() {
        Some((owner, list)) if *owner == id => Some(list.clone()),
        _ => None,
    });
    let target = match known.ok()? {
        Some(list) => match insert(list, at, target) {
            Ok(guard) => return Some(guard),
            Err(target) => target,
        },
        None => target,
    };
    let list = start_watcher(&runtime);
    LOCAL.set(Some((id, list.clone())));
    insert(list, at, target).ok()
}

fn insert(list: List, at: Moment, target: Target) -> Result<AlarmGuard, Target> {
    let mut alarms = list.lock();
    if alarms.closed {
        return Err(target);
    }
    let key = alarms.young.insert((at, target));
    let epoch = alarms.epoch;
    alarms.set_since_sweep = true;
    let watcher = alarms.sweep_by(at);
    drop(alarms);
    watcher.into_iter().for_each(Waker::wake);
    Ok(AlarmGuard { list, at, epoch, key })
}

#[cold]
fn start_watcher(runtime: &Handle) -> List {
    let next_sweep = Moment::now() + LINGER;
    let list = Arc::new(Mutex::new(Alarms {
        young: Slab::new(),
        sorted: BTreeMap::new(),
        epoch: 0,
        next_sweep,
        set_since_sweep: true,
        watcher: None,
        closed: false,
    }));
    // Made here so that a runtime without timers panics in the caller, not unseen in the task.
    let sleep = Box::pin(tokio::time::sleep_until(next_sweep.into()));
    runtime.spawn(Watcher { list: list.clone(), sleep });
    list
}

impl Alarms {
    /// Brings the next sweep forward to `at`. Returns the watcher if it must be told.
    #[inline]
    fn sweep_by(&mut self, at: Moment) -> Option<Waker> {
        if at >= self.next_sweep {
            return None;
        }
        self.next_sweep = at;
        self.watcher.take()
    }

    fn sweep(&mut self, now: Moment) -> Vec<Target> {
        for (key, (at, target)) in std::mem::take(&mut self.young) {
            self.sorted.insert((at, self.epoch, key), target);
        }
        self.epoch += 1;
        let mut due = Vec::new();
        while let Some(first) = self.sorted.first_entry().filter(|first| first.key().0 <= now) {
            due.push(first.remove());
        }
        let was_used = std::mem::take(&mut self.set_since_sweep);
        self.closed = self.sorted.is_empty() && !was_used && due.is_empty();
        self.next_sweep = self.sorted.first_key_value().map_or(now + LINGER, |(key, _)| key.0);
        due
    }
}

struct Watcher {
    list: List,
    sleep: Pin<Box<Sleep>>,
}

impl Future for Watcher {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let now = Moment::now();
            let mut alarms = self.list.lock();
            let due = if now >= alarms.next_sweep { alarms.sweep(now) } else { Vec::new() };
            if alarms.closed {
                return Poll::Ready(());
            }
            alarms.watcher = Some(cx.waker().clone());
            let next_sweep = alarms.next_sweep;
            drop(alarms);
            due.into_iter().for_each(|target| target.ring(now));
            self.sleep.as_mut().reset(next_sweep.into());
            ready!(self.sleep.as_mut().poll(cx));
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let mut alarms = self.list.lock();
        alarms.closed = true;
        alarms.watcher = None;
        let young = std::mem::take(&mut alarms.young);
        let sorted = std::mem::take(&mut alarms.sorted);
        drop(alarms);
        let young = young.into_iter().map(|(_, (_, target))| target);
        young.chain(sorted.into_values()).for_each(|target| target.orphaned());
    }
}

/// Cancels its alarm when dropped.
pub struct AlarmGuard {
    list: List,
    at: Moment,
    epoch: u64,
    key: usize,
}

impl AlarmGuard {
    /// When it rings.
    pub fn at(&self) -> Moment {
        self.at
    }
}

impl Drop for AlarmGuard {
    fn drop(&mut self) {
        let mut alarms = self.list.lock();
        let mut watcher = None;
        let target = if self.epoch == alarms.epoch {
            alarms.young.try_remove(self.key).map(|(_, target)| target)
        } else {
            let target = alarms.sorted.remove(&(self.at, self.epoch, self.key));
            if alarms.sorted.is_empty() {
                watcher = alarms.sweep_by(Moment::now() + LINGER);
            }
            target
        };
        drop(alarms);
        drop(target);
        watcher.into_iter().for_each(Waker::wake);
    }
}

impl fmt::Debug for AlarmGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AlarmGuard").field("at", &self.at).finish_non_exhaustive()
    }
}
