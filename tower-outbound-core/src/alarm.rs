//! Timers that ring without anybody polling.
//!
//! Each thread has one list of them and one task, which ends a second after its last alarm.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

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
    /// By time, and then by the order in which they were set.
    pending: BTreeMap<(Moment, u64), Target>,
    count: u64,
    /// The count when the watcher last woke.
    seen: u64,
    wakes_at: Moment,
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
    alarms.count += 1;
    let key = (at, alarms.count);
    alarms.pending.insert(key, target);
    let watcher = alarms.wake_by(at);
    drop(alarms);
    watcher.into_iter().for_each(Waker::wake);
    Ok(AlarmGuard { list, key })
}

#[cold]
fn start_watcher(runtime: &Handle) -> List {
    let wakes_at = Moment::now() + LINGER;
    let list = Arc::new(Mutex::new(Alarms {
        pending: BTreeMap::new(),
        count: 0,
        seen: 0,
        wakes_at,
        watcher: None,
        closed: false,
    }));
    // Made here so that a runtime without timers panics in the caller, not unseen in the task.
    let sleep = Box::pin(tokio::time::sleep_until(wakes_at.into()));
    runtime.spawn(Watcher { list: list.clone(), sleep });
    list
}

impl Alarms {
    /// Brings the watcher's next look forward to `at`. Returns its waker if it must be told.
    fn wake_by(&mut self, at: Moment) -> Option<Waker> {
        if at >= self.wakes_at {
            return None;
        }
        self.wakes_at = at;
        self.watcher.take()
    }

    fn take_due(&mut self, now: Moment) -> Vec<Target> {
        let mut due = Vec::new();
        while let Some(first) = self.pending.first_entry().filter(|first| first.key().0 <= now) {
            due.push(first.remove());
        }
        let was_used = std::mem::replace(&mut self.seen, self.count) != self.count;
        self.closed = self.pending.is_empty() && !was_used && due.is_empty();
        self.wakes_at = self.pending.first_key_value().map_or(now + LINGER, |(key, _)| key.0);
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
            let due = if now >= alarms.wakes_at { alarms.take_due(now) } else { Vec::new() };
            if alarms.closed {
                return Poll::Ready(());
            }
            alarms.watcher = Some(cx.waker().clone());
            drop(alarms);
            due.into_iter().for_each(|target| target.ring(now));
            // Read after the ringing, which may have set alarms that are due already.
            let wakes_at = self.list.lock().wakes_at;
            if wakes_at > now {
                self.sleep.as_mut().reset(wakes_at.into());
                ready!(self.sleep.as_mut().poll(cx));
            }
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let mut alarms = self.list.lock();
        alarms.closed = true;
        alarms.watcher = None;
        let pending = std::mem::take(&mut alarms.pending);
        drop(alarms);
        pending.into_values().for_each(|target| target.orphaned());
    }
}

/// Cancels its alarm when dropped.
pub struct AlarmGuard {
    list: List,
    key: (Moment, u64),
}

impl AlarmGuard {
    /// When it rings.
    #[inline]
    pub fn at(&self) -> Moment {
        self.key.0
    }

    /// Sets another alarm on the runtime of this one, from any thread. `None` if that has shut down.
    pub(crate) fn set_beside(&self, at: Moment, target: Target) -> Option<Self> {
        insert(self.list.clone(), at, target).ok()
    }
}

impl Drop for AlarmGuard {
    fn drop(&mut self) {
        let mut alarms = self.list.lock();
        let target = alarms.pending.remove(&self.key);
        let is_last = target.is_some() && alarms.pending.is_empty();
        let watcher = is_last.then(|| alarms.wake_by(Moment::now() + LINGER)).flatten();
        drop(alarms);
        drop(target);
        watcher.into_iter().for_each(Waker::wake);
    }
}

impl fmt::Debug for AlarmGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AlarmGuard").field("at", &self.at()).finish_non_exhaustive()
    }
}
