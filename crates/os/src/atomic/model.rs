//! Lets loom check code that finds its atomics in mapped memory.
//!
//! loom's own atomics cannot lie there. These have the standard layout, and inside [`shadowed`]
//! each address is given one of loom's. That holds the difference from the real word, which is left
//! alone.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use zerocopy::FromBytes;

type Shadow = Rc<loom::sync::atomic::AtomicU64>;
/// Those in use by address, and the rest.
type Shadows = (HashMap<usize, Shadow>, Vec<Shadow>);

/// How many words a model may touch.
const WORDS: usize = 128;

thread_local! {
    /// All of loom's threads run on one real thread.
    static SHADOWS: RefCell<Option<Shadows>> = const { RefCell::new(None) };
}

/// Runs the part of a model that loom should see. What it stores is forgotten afterwards.
pub fn shadowed<T>(body: impl FnOnce() -> T) -> T {
    // To loom, making an atomic is a write, which must come before the other threads start.
    SHADOWS.set(Some((HashMap::new(), (0..WORDS).map(|_| Shadow::default()).collect())));
    let result = body();
    SHADOWS.set(None);
    result
}

fn shadow_of<T>(word: &T) -> Option<Shadow> {
    SHADOWS.with_borrow_mut(|shadows| {
        let (used, unused) = shadows.as_mut().filter(|_| !std::thread::panicking())?;
        let entry = used.entry(std::ptr::from_ref(word).addr());
        Some(entry.or_insert_with(|| unused.pop().expect("the model has too many words")).clone())
    })
}

pub fn fence(order: Ordering) {
    if SHADOWS.with_borrow(Option::is_some) && !std::thread::panicking() {
        loom::sync::atomic::fence(order);
    } else {
        std::sync::atomic::fence(order);
    }
}

/// Of two threads that come here, the second sees all that the first did before. That is what a
/// light and a heavy barrier give together, and neither gives it with an ordinary fence.
pub(super) fn meet_at_barrier() {
    static MEETING: AtomicU32 = AtomicU32::new(0);
    shadow_of(&MEETING).map(|meeting| meeting.fetch_add(1, AcqRel));
}

/// loom takes SeqCst accesses for AcqRel. A fence after each such write is how x86 does them.
fn after_write(order: Ordering) {
    if order == SeqCst {
        fence(SeqCst);
    }
}

macro_rules! atomic {
    ($name:ident, $type:ty, $($update:ident: $result:expr),*) => {
        #[derive(FromBytes)]
        #[repr(transparent)]
        pub struct $name(std::sync::atomic::$name);

        impl std::ops::Deref for $name {
            type Target = std::sync::atomic::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl $name {
            pub const fn new(value: $type) -> $name {
                $name(std::sync::atomic::$name::new(value))
            }

            fn hide(&self, value: $type) -> u64 {
                (value ^ self.0.load(Relaxed)).into()
            }

            fn reveal(&self, difference: u64) -> $type {
                difference as $type ^ self.0.load(Relaxed)
            }

            pub fn load(&self, order: Ordering) -> $type {
                shadow_of(self).map_or_else(|| self.0.load(order), |one| self.reveal(one.load(order)))
            }

            pub fn store(&self, value: $type, order: Ordering) {
                let Some(shadow) = shadow_of(self) else { return self.0.store(value, order) };
                shadow.store(self.hide(value), order);
                after_write(order);
            }

            pub fn compare_exchange(
                &self,
                old: $type,
                new: $type,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$type, $type> {
                let Some(shadow) = shadow_of(self) else {
                    return self.0.compare_exchange(old, new, success, failure);
                };
                let outcome = shadow.compare_exchange(self.hide(old), self.hide(new), success, failure);
                outcome.map(|_| after_write(success)).map(|()| old).map_err(|found| self.reveal(found))
            }

            pub fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                mut change: impl FnMut($type) -> Option<$type>,
            ) -> Result<$type, $type> {
                let mut old = self.load(failure);
                loop {
                    match self.compare_exchange(old, change(old).ok_or(old)?, success, failure) {
                        Ok(old) => return Ok(old),
                        Err(found) => old = found,
                    }
                }
            }

            $(pub fn $update(&self, operand: $type, order: Ordering) -> $type {
                let result: fn($type, $type) -> $type = $result;
                let failure = match order {
                    Release => Relaxed,
                    AcqRel => Acquire,
                    same => same,
                };
                self.fetch_update(order, failure, |old| Some(result(old, operand))).unwrap_or_else(|old| old)
            })*
        }
    };
    ($name:ident, $type:ty) => {
        atomic!(
            $name, $type,
            swap: |_, new| new,
            fetch_add: <$type>::wrapping_add,
            fetch_sub: <$type>::wrapping_sub,
            fetch_and: |old, mask| old & mask,
            fetch_or: |old, mask| old | mask
        );
    };
}

atomic!(AtomicU32, u32);
atomic!(AtomicU64, u64);
