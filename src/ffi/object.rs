//! Pairs each struct that C sees with the object behind it, and tracks them for their context.

use super::guard::null;
use crate::{membership, options};
use libc::{pthread_cond_t, pthread_mutex_t};
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_abi::ibv_context;
use softhca_control::debug::Verb;
use softhca_core::Events;
use softhca_device::Context;
use softhca_os::fork;
use softhca_types::reason::counted;
use softhca_types::{Result, because, require};
use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// What lies behind one kind of C struct.
pub trait VerbsObject: Sized {
    /// The struct that programs pass.
    type Public;
    /// That struct with whatever libibverbs expects after it.
    type Whole;
    /// What it is called, and the verb that destroys it.
    const ENDING: (&str, Verb);
    /// Tells the virtio driver's object from the usual one with the same verb.
    const IS_VIRTIO: bool = false;

    /// Ends the object, or refuses. `forced` is set when its whole context is closing.
    fn close(&self, public: *mut Self::Public, forced: bool) -> Result<()>;
}

#[repr(C)]
struct Object<T: VerbsObject> {
    whole: UnsafeCell<T::Whole>,
    /// Its type's `tag`, plus the fork generation in which it was made. 0 once it is destroyed.
    born: u32,
    behind: T,
    serial: u64,
    owner: *const ContextHandle,
}

/// Tells a `T` from other memory.
const fn tag<T: VerbsObject>() -> u32 {
    0xb6c5_0000u32.wrapping_add((T::ENDING.1 as u32) << 16 | (T::IS_VIRTIO as u32) << 28)
}

/// An object's address, and `destroy_at` and the name of its type.
type Live = (usize, unsafe fn(usize, bool) -> Result<()>, &'static str);

/// What lies behind an `ibv_context`.
pub struct ContextHandle {
    pub context: Arc<Context>,
    pub driver: Option<Arc<softhca_driver::Device>>,
    pub public: *mut ibv_context,
    born: u32,
    /// The last serial, and the live objects in the order in which they were made.
    objects: Mutex<(u64, BTreeMap<u64, Live>)>,
}

/// The end of the block that libibverbs allocates for a context.
#[repr(C)]
pub struct ContextTail {
    pub public: ibv_context,
    /// Acquire and release: a forked child replaces it.
    pub device: AtomicPtr<ContextHandle>,
}

impl ContextHandle {
    pub fn new(context: Arc<Context>, public: *mut ibv_context) -> Box<ContextHandle> {
        Box::new(ContextHandle {
            context,
            driver: membership::driver(),
            public,
            born: fork::generation(),
            objects: Mutex::default(),
        })
    }

    /// # Safety
    /// `public` must be null or an open context of ours.
    pub unsafe fn of<'a>(public: *mut ibv_context) -> Result<&'a ContextHandle> {
        require(!public.is_null(), Errno::INVAL)?;
        static REOPENING: fork::PerProcess<Mutex<()>> = fork::PerProcess::new();
        // SAFETY: the caller's promise. An inherited device is never freed.
        unsafe {
            let device = &(*public.cast::<ContextTail>()).device;
            if (*device.load(Acquire)).is_inherited() {
                let _reopening = REOPENING.get().lock();
                if (*device.load(Acquire)).is_inherited() {
                    require((*device.load(Acquire)).has_its_pipe(), Errno::BADF)?;
                    device.store(Box::into_raw(super::driver::reopen(public)?), Release);
                }
            }
            Ok(&*device.load(Acquire))
        }
    }

    /// False if the program has closed `async_fd`.
    pub fn has_its_pipe(&self) -> bool {
        self.context.port.async_pipe.is_open()
    }

    pub fn is_inherited(&self) -> bool {
        self.born != fork::generation()
    }

    /// Hands an object to C.
    pub fn adopt<T: VerbsObject>(&self, whole: T::Whole, behind: T) -> *mut T::Public {
        let (last, objects) = &mut *self.objects.lock();
        *last += 1;
        let object = Object {
            whole: UnsafeCell::new(whole),
            born: tag::<T>() + self.born,
            behind,
            serial: *last,
            owner: self,
        };
        let public = Box::into_raw(Box::new(object));
        objects.insert(*last, (public.expose_provenance(), destroy_at::<T>, T::ENDING.0));
        public.cast()
    }

    fn report_leaks(&self) {
        let mut left = BTreeMap::<_, u64>::new();
        self.objects.lock().1.values().for_each(|live| *left.entry(live.2).or_default() += 1);
        let left: Vec<_> = left.into_iter().map(|(noun, number)| counted(number, noun)).collect();
        if !left.is_empty() {
            options::diagnostics().report(format_args!(
                "the device is closed with objects leaked: {}",
                left.join(", ")
            ));
        }
    }

    /// Destroys what the program has left, as the kernel would.
    pub fn close(&self) {
        self.report_leaks();
        // An object may be in use by an older one, such as a region by a window.
        for _pass in 0..4 {
            let left: Vec<_> = self.objects.lock().1.values().rev().copied().collect();
            for (address, destroy, _) in left {
                // SAFETY: it is live, and `destroy` is the one for its type.
                let _ = unsafe { destroy(address, true) };
            }
        }
        membership::close(&self.context);
    }
}

/// The object behind a C struct. A forked child may not use those that it inherited: the memory
/// behind them is not there.
///
/// # Safety
/// `public` must be null or come from `adopt::<T>`, and stay live for `'a`.
#[inline(always)]
pub unsafe fn peek<'a, T: VerbsObject>(public: *mut T::Public) -> Option<&'a T> {
    // SAFETY: the caller's promise.
    unsafe {
        let object = std::ptr::NonNull::new(public.cast::<Object<T>>())?.as_ptr();
        ((*object).born == tag::<T>() + fork::generation()).then(|| &(*object).behind)
    }
}

/// As `peek`, with the reason.
///
/// # Safety
/// As for `peek`.
#[inline(always)]
pub unsafe fn get<'a, T: VerbsObject>(public: *mut T::Public) -> Result<&'a T> {
    #[cold]
    fn unusable(born: Option<u32>, address: usize, noun: &str) -> Errno {
        match born {
            None => null(),
            Some(born) if born < fork::generation() => {
                because!(
                    Errno::IO,
                    "the object was made before the fork, and belongs to the parent"
                )
            }
            _ => {
                because!(Errno::INVAL, "{address:#x} is no {noun}: it is corrupt, or was destroyed")
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        peek(public).ok_or_else(|| {
            let born = (!public.is_null()).then(|| (*public.cast::<Object<T>>()).born);
            unusable(born.map(|born| born.wrapping_sub(tag::<T>())), public.addr(), T::ENDING.0)
        })
    }
}

/// As `get`, for a pointer that may be null.
///
/// # Safety
/// As for `get`.
pub unsafe fn get_optional<'a, T: VerbsObject>(public: *mut T::Public) -> Result<Option<&'a T>> {
    // SAFETY: the caller's promise.
    (!public.is_null()).then(|| unsafe { get(public) }).transpose()
}

/// As `get`, with the context that the object belongs to.
///
/// # Safety
/// As for `get`.
pub unsafe fn get_with_device<'a, T: VerbsObject>(
    public: *mut T::Public,
) -> Result<(&'a T, &'a ContextHandle)> {
    // SAFETY: the caller's promise, and a context outlives its objects.
    unsafe { Ok((get(public)?, &*(*public.cast::<Object<T>>()).owner)) }
}

pub unsafe fn destroy_at<T: VerbsObject>(address: usize, forced: bool) -> Result<()> {
    let object = std::ptr::with_exposed_provenance_mut::<Object<T>>(address);
    // SAFETY: it came from `adopt::<T>`, and nobody uses it after it has closed.
    unsafe {
        let (behind, device) = get_with_device::<T>(object.cast())?;
        behind.close(object.cast(), forced)?;
        device.objects.lock().1.remove(&(*object).serial);
        (&raw mut (*object).born).write_volatile(0);
        drop(Box::from_raw(object));
    }
    Ok(())
}

/// The provider op that destroys a `T`. In a forked child it succeeds and does nothing.
pub unsafe extern "C" fn destroy<T: VerbsObject>(public: *mut T::Public) -> c_int {
    // SAFETY: C's pointers.
    super::guard::status(T::ENDING.1, || unsafe {
        match get::<T>(public) {
            Err(Errno::IO) => Ok(()),
            _ => destroy_at::<T>(public.expose_provenance(), false),
        }
    })
}

/// Withdraws a closed object's unread events, and waits until the program has acknowledged the
/// rest.
///
/// # Safety
/// The three pointers must be into the object's C struct.
pub unsafe fn await_acks(
    events: &Events,
    verb: Verb,
    mutex: *mut pthread_mutex_t,
    cond: *mut pthread_cond_t,
    acked: *const u32,
) -> Result<()> {
    let delivered = events.settle()?;
    // SAFETY: the caller's promise. libibverbs counts under this mutex and signals this condition.
    unsafe {
        // Some programs acknowledge more than they got.
        let owed = || (delivered.wrapping_sub(acked.read_volatile()) as i32).max(0) as u32;
        if options::diagnostics().is_checking() {
            // Another thread may be about to.
            let pause = |_: &u32| std::thread::sleep(std::time::Duration::from_millis(1));
            if (0..1000).take_while(|_| owed() > 0).inspect(pause).count() == 1000 {
                options::diagnostics().report(format_args!(
                    "{verb:?} is waiting for {}",
                    counted(owed(), "unacknowledged event")
                ));
            }
        }
        libc::pthread_mutex_lock(mutex);
        while owed() > 0 {
            libc::pthread_cond_wait(cond, mutex);
        }
        libc::pthread_mutex_unlock(mutex);
    }
    Ok(())
}

/// Calls `await_acks` with the `mutex`, the `cond` and a counter of a C struct.
macro_rules! await_acks_in {
    ($events:expr, $public:expr, $counter:ident) => {
        $crate::ffi::object::await_acks(
            $events,
            Self::ENDING.1,
            &raw mut (*$public).mutex,
            &raw mut (*$public).cond,
            &raw const (*$public).$counter,
        )
    };
}
pub(super) use await_acks_in;
