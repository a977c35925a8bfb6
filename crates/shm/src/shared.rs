//! References into shared mappings.

use rustix::fd::AsFd;
use rustix::io::Errno;
use softhca_os::atomic::{AtomicU32, AtomicU64};
use softhca_os::mapping::Mapping;
use softhca_types::Result;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

/// A type that may lie in memory which others write.
///
/// # Safety
/// It must consist of atomics only. `shareable!` checks that.
pub unsafe trait Shareable: Sync + 'static {}

// SAFETY: these are atomics, or are made of what is shareable.
unsafe impl Shareable for AtomicU32 {}
// SAFETY: as above.
unsafe impl Shareable for AtomicU8 {}
// SAFETY: as above.
unsafe impl Shareable for AtomicU64 {}
// SAFETY: as above.
unsafe impl<T: Shareable, const N: usize> Shareable for [T; N] {}

/// Declares structs with a C layout whose fields are all `Shareable`, and so are too.
#[macro_export]
macro_rules! shareable {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident $(<const $size:ident: usize>)? {
        $($(#[$doc:meta])* $field_vis:vis $field:ident: $type:ty),* $(,)?
    })*) => {$(
        #[derive(zerocopy::FromBytes)]
        #[repr(C)]
        $(#[$meta])*
        $vis struct $name $(<const $size: usize>)? { $($(#[$doc])* $field_vis $field: $type),* }

        // SAFETY: the bounds hold each field to the trait's promise.
        unsafe impl $(<const $size: usize>)? $crate::Shareable for $name $(<$size>)?
        where $($type: $crate::Shareable),* {}
    )*};
}

/// A reference that keeps its mapping alive.
pub struct Shared<T: ?Sized> {
    value: NonNull<T>,
    mapping: Option<Arc<Mapping>>,
}

// SAFETY: it is a shared reference to a `T`.
unsafe impl<T: ?Sized + Sync> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: ?Sized + Sync> Sync for Shared<T> {}

impl<T: Shareable> Shared<[T]> {
    pub(crate) fn array(mapping: Arc<Mapping>, offset: usize, len: usize) -> Result<Shared<[T]>> {
        let start = NonNull::new(mapping.start().wrapping_add(offset).cast::<T>());
        let room = mapping.size().checked_sub(offset).map(|room| room / size_of::<T>());
        let start =
            start.filter(|start| start.is_aligned() && Some(len) <= room).ok_or(Errno::INVAL)?;
        Ok(Shared { value: NonNull::slice_from_raw_parts(start, len), mapping: Some(mapping) })
    }

    pub fn whole(mapping: Mapping) -> Result<Shared<[T]>> {
        let len = mapping.size() / size_of::<T>();
        Shared::array(Arc::new(mapping), 0, len)
    }

    /// Maps the elements that lie in a range of a file.
    pub fn of_file(file: impl AsFd, range: Range<u64>) -> Result<Shared<[T]>> {
        Shared::whole(Mapping::shared(file, range.start, range.count())?)
    }

    pub fn element(&self, index: usize) -> Option<Shared<T>> {
        (index < self.len()).then(|| self.project(|all| &all[index]))
    }
}

impl<T: ?Sized + 'static> Shared<T> {
    /// With a shorter-lived `T`, `part` could return a borrow that the result outlives.
    pub fn project<U: ?Sized>(&self, part: impl FnOnce(&T) -> &U) -> Shared<U> {
        Shared { value: part(self).into(), mapping: self.mapping.clone() }
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Shared<T> {
        Shared { value: self.value, mapping: self.mapping.clone() }
    }
}

impl<T> From<&'static T> for Shared<T> {
    fn from(value: &'static T) -> Shared<T> {
        Shared { value: value.into(), mapping: None }
    }
}

impl<T: ?Sized> std::ops::Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: it is static, or lies aligned in the mapping, where any bytes are valid atomics.
        unsafe { self.value.as_ref() }
    }
}
