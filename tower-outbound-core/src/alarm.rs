//! Timers that ring without anybody polling.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use thread_local::ThreadLocal;
use tokio::runtime::{Handle, Id};
use tokio::time::Sleep;

use crate::sync::Mutex;
use crate::time::Moment;

const LINGER: Duration = Duration::from_secs(1);

/// Something to notify at a set time.
pub trait Alarm: Send + Sync {
    /// The time has come. Called with nothing locked.
    fn ring(self: Arc<Self>, now: Moment);

    /// The runtime shut down first, so the alarm will never ring.
    fn orphaned(&self) {}
}

type Target = Arc<dyn Alarm>;
type List = Arc<Mutex<Schedule>>;

struct Schedule {
    /// By time, and then by the order in which they were set.
    pending: BTreeMap<(Moment, u64), Target>,
    count: u64,
    /// The count when the watcher last woke.
    seen: u64,
    wakes_at: Moment,
    watcher: Option<Waker>,
    closed: bool,
}

/// A layer's alarms. Each thread that sets some has one task for them, which ends a second after
/// its last alarm.
#[derive(Default)]
pub struct Alarms(ThreadLocal<RefCell<Option<(Id, List)>>>);

impl Alarms {
    /// Rings `target` at `at`, unless the guard is dropped first. `None` outside a tokio runtime.
    pub fn set(&self, at: Moment, mut target: Arc<dyn Alarm>) -> Option<AlarmGuard> {
        let runtime = Handle::try_current().ok()?;
        let (id, local) = (runtime.id(), self.0.get_or_default());
        let known = local.borrow().as_ref().filter(|it| it.0 == id).map(|it| it.1.clone());
        if let Some(list) = known {
            match insert(list, id, at, target) {
                Ok(guard) => return Some(guard),
                Err(returned) => target = returned,
            }
        }
        let list = start_watcher(&runtime);
        local.replace(Some((id, list.clone())));
        insert(list, id, at, target).ok()
    }
}

impl fmt::Debug for Alarms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Alarms").finish_non_exhaustive()
    }
}

fn insert(list: List, runtime: Id, at: Moment, target: Target) -> Result<AlarmGuard, Target> {
    let mut schedule = list.lock();
    if schedule.closed {
        return Err(target);
    }
    schedule.count += 1;
    let key = (at, schedule.count);
    schedule.pending.insert(key, target);
    let watcher = schedule.wake_by(at);
    drop(schedule);
    watcher.into_iter().for_each(Waker::wake);
    Ok(AlarmGuard { list, runtime, key })
}

#[cold]
fn start_watcher(runtime: &Handle) -> List {
    let wakes_at = Moment::now() + LINGER;
    let list = Arc::new(Mutex::new(Schedule {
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

impl Schedule {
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
            let mut schedule = self.list.lock();
            let due = if now >= schedule.wakes_at { schedule.take_due(now) } else { Vec::new() };
            if schedule.closed {
                return Poll::Ready(());
            }
            schedule.watcher = Some(cx.waker().clone());
            drop(schedule);
            for target in due {
                // Ending a call runs users' destructors, and one's panic must not cost the rest.
                _ = catch_unwind(AssertUnwindSafe(|| target.ring(now)));
            }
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
        let mut schedule = self.list.lock();
        schedule.closed = true;
        schedule.watcher = None;
        let pending = std::mem::take(&mut schedule.pending);
        drop(schedule);
        pending.into_values().for_each(|target| target.orphaned());
    }
}

/// Cancels its alarm when dropped.
pub struct AlarmGuard {
    list: List,
    runtime: Id,
    key: (Moment, u64),
}

impl AlarmGuard {
    /// When it rings.
    #[inline]
    pub fn at(&self) -> Moment {
        self.key.0
    }

    pub(crate) fn runtime(&self) -> Id {
        self.runtime
    }
}

impl Drop for AlarmGuard {
    fn drop(&mut self) {
        let mut schedule = self.list.lock();
        let target = schedule.pending.remove(&self.key);
        let is_last = target.is_some() && schedule.pending.is_empty();
        let watcher = is_last.then(|| schedule.wake_by(Moment::now() + LINGER)).flatten();
        drop(schedule);
        drop(target);
        watcher.into_iter().for_each(Waker::wake);
    }
}

impl fmt::Debug for AlarmGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AlarmGuard").field("at", &self.at()).finish_non_exhaustive()
    }
}
