//! What a layer has to do for a call, and what it leaves to the one directly below it.

use std::ops::BitOr;
use std::sync::atomic::Ordering::Relaxed;

use super::{Call, Role};

/// A set of things to be done for a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Duties(u8);

impl Duties {
    pub(crate) const NONE: Self = Self(0);
    /// Take a hold on it: it is on its way through layers of ours, of which none has yet.
    pub(crate) const HOLD: Self = Self(1);
    /// End it if its future, or before that its request, is dropped.
    pub(crate) const CANCEL: Self = Self(2);
    /// Wake its task if it expires.
    pub(crate) const WAKE: Self = Self(4);
    /// List it, so that it can be found while nobody polls it.
    pub(crate) const ENLIST: Self = Self(8);
    /// Make the layer's result that of the call. Not left to another layer.
    pub(crate) const END: Self = Self(16);
    /// Bring an error up to date, as no layer above waits to. Not left to another layer.
    pub(crate) const REPORT: Self = Self(32);

    #[inline]
    pub(crate) fn contains(self, duty: Self) -> bool {
        self.0 & duty.0 == duty.0
    }

    #[inline]
    pub(crate) fn without(self, duties: Self) -> Self {
        Self(self.0 & !duties.0)
    }
}

impl BitOr for Duties {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Only whoever has the request reads or writes a call's duties.
impl Call {
    #[inline]
    pub(crate) fn duties(&self) -> Duties {
        Duties(self.0.duties.load(Relaxed))
    }

    #[inline]
    pub(super) fn set_duties(&self, duties: Duties) {
        self.0.duties.store(duties.0, Relaxed);
    }

    /// Notes that the request is with the layer of `role`, and what is left to be done.
    #[inline]
    pub(crate) fn reach(&self, role: Role, duties: Duties) {
        self.0.innermost.store(role as u8, Relaxed);
        self.set_duties(duties);
    }

    /// Lists the call now if it is to be listed, which is quickest before the record is shared.
    #[inline]
    pub fn list_if_asked(&mut self) {
        let duties = self.duties();
        if duties.contains(Duties::ENLIST) {
            self.set_duties(duties.without(Duties::ENLIST));
            self.enlist(duties.contains(Duties::WAKE));
        }
    }
}
