//! Before the program starts, puts this host's choices back in place of those that a launcher has
//! brought from another. `softhca_control::host` describes the arrangement.

use libc::c_char;
use softhca_control::fabric::{COMMAND_VARIABLE, DIR_VARIABLE, DRIVERS_VARIABLE, SYSFS_VARIABLE};
use softhca_control::host::{self, Choices};
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;

unsafe extern "C" {
    static environ: *mut *const c_char;
}

/// An entry of the environment. It is changed in place, because `main` gets the same array, and
/// because a shell has a `setenv` of its own, which is not ready yet.
struct Entry {
    slot: &'static mut *const c_char,
    name: &'static OsStr,
    value: &'static OsStr,
}

impl Entry {
    fn set(&mut self, value: &OsStr) {
        if let Ok(text) = CString::new([self.name.as_bytes(), b"=", value.as_bytes()].concat()) {
            *self.slot = text.into_raw();
        }
    }

    fn choices(&self) -> Option<Choices> {
        Choices::parse(self.name, self.value)
    }

    /// For a launcher that forwards only some variables.
    fn is_path_of_another_host(&self, here: &str) -> bool {
        match self.name.to_str() {
            Some(DIR_VARIABLE | SYSFS_VARIABLE | DRIVERS_VARIABLE) => {
                host::of_path(self.value).is_some_and(|host| host != here)
            }
            Some(COMMAND_VARIABLE) => rustix::fs::stat(self.value).is_err(),
            _ => false,
        }
    }
}

/// # Safety
/// Nothing else may use the environment while the entries live.
unsafe fn entries() -> impl Iterator<Item = Entry> {
    // SAFETY: the environment is null, or an array of C strings that ends in null.
    unsafe {
        let slots = (0..).take_while(|_| !environ.is_null()).map(|index| &mut *environ.add(index));
        slots.take_while(|slot| !slot.is_null()).filter_map(|slot| {
            let mut parts = CStr::from_ptr(*slot).to_bytes().splitn(2, |&byte| byte == b'=');
            let (name, value) = parts.next().zip(parts.next())?;
            Some(Entry { slot, name: OsStr::from_bytes(name), value: OsStr::from_bytes(value) })
        })
    }
}

extern "C" fn restore() {
    // SAFETY: the program has not started.
    let entries = || unsafe { entries() };
    let here = host::name();
    let (own, others): (Vec<_>, Vec<_>) =
        entries().filter_map(|entry| entry.choices()).partition(|choices| choices.host == here);
    let Some(own) = own.first() else { return };
    for mut entry in entries() {
        if let Some((_, ours)) = own.values.iter().find(|(name, _)| name == entry.name) {
            let is_theirs = others.iter().any(|theirs| theirs.include(entry.name, entry.value));
            if ours != entry.value && (is_theirs || entry.is_path_of_another_host(&here)) {
                entry.set(ours);
            }
        } else if entry.choices().is_some_and(|choices| choices.host != here) {
            // Whatever the program sets from now on is meant.
            entry.set(OsStr::new(""));
        }
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = restore;
