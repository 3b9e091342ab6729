//! Giving back the storage of a surge once it is over.

use slab::Slab;

const KEPT_CAPACITY: usize = 256;

/// Removes an entry, and with the last one the storage for many.
#[inline]
pub fn remove_and_shrink<T>(slab: &mut Slab<T>, key: usize) -> T {
    let value = slab.remove(key);
    if slab.is_empty() && slab.capacity() > KEPT_CAPACITY {
        *slab = Slab::new();
    }
    value
}
