//! Finds the definition that a hook hides: another library's hook, or libc's.
//!
//! `dlsym(RTLD_NEXT)` cannot serve. Before glibc 2.36 it gives the oldest version of a symbol, and
//! before 2.34 it allocates, which deadlocks an allocator that calls a hook while it starts up.

use libc::{Elf64_Sym, c_char, c_int, c_void, dl_phdr_info};
use std::ffi::CStr;
use std::ptr::null_mut;

/// The function that we hide, or `None` if this libc lacks it. It is looked up when we are loaded,
/// because the search takes the loader's lock, which a signal handler must not.
macro_rules! next {
    ($name:ident: fn($($argument:ty),*) -> $result:ty) => {{
        use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
        const UNKNOWN: usize = 1;
        // Relaxed: racing threads find the same address.
        static FOUND: AtomicUsize = AtomicUsize::new(UNKNOWN);
        extern "C" fn find() {
            let name = std::ffi::CStr::from_bytes_until_nul(concat!(stringify!($name), "\0").as_bytes());
            FOUND.store(name.map_or(0, $crate::next::find), Relaxed);
        }
        #[used]
        #[unsafe(link_section = ".init_array")]
        static AT_LOAD: extern "C" fn() = find;
        // Another library's constructor may come before ours.
        if FOUND.load(Relaxed) == UNKNOWN {
            find();
        }
        type Next = Option<unsafe extern "C-unwind" fn($($argument),*) -> $result>;
        std::mem::transmute::<usize, Next>(FOUND.load(Relaxed))
    }};
}
pub(crate) use next;

/// Defines hooks. In each body `$real` is the next definition, and its unsafe calls rest on passing
/// the caller's arguments on.
macro_rules! hooks {
    ($([$($name:ident),+] $arguments:tt -> $result:ty = |$real:ident| $body:expr;)*) => {
        $($($crate::next::hooks!(@one $name $arguments -> $result = |$real| $body);)+)*
    };
    (@one $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$real:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller's arguments are passed on.
            unsafe {
                match $crate::next::next!($name: fn($($type),*) -> $result) {
                    Some($real) => $body,
                    None => $crate::fail(libc::ENOSYS, $crate::next::Failure::FAILED),
                }
            }
        }
    };
}
pub(crate) use hooks;

/// What a function of libc returns when it fails.
pub trait Failure {
    const FAILED: Self;
}

macro_rules! failures {
    ($($type:ty = $value:expr),*) => {$(impl Failure for $type { const FAILED: $type = $value; })*};
}
failures!(c_int = -1, isize = -1, i64 = -1, () = ());

impl<T> Failure for *mut T {
    const FAILED: *mut T = null_mut();
}

// From <elf.h>.
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const STT_GNU_IFUNC: u8 = 10;
/// Marks a version that only programs linked against an older release get.
const VERSYM_HIDDEN: u16 = 0x8000;

/// A loaded object's dynamic section.
struct Object {
    base: usize,
    dynamic: *const [usize; 2],
}

impl Object {
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        // SAFETY: the section ends with a tag of 0.
        let entries = (0..).map(|index| unsafe { *self.dynamic.add(index) });
        let [_, address] =
            entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag)?;
        // The loader relocates the section only where that is writable. Neither value tells which
        // by its size, as gVisor's vDSO is linked for the top of memory.
        let readings = [address, self.base.wrapping_add(address)].into_iter();
        readings.min_by_key(|at| at.abs_diff(self.dynamic.addr())).map(|at| at as *const T)
    }

    /// The first symbol in the hash chain of `name` that `accept` takes.
    fn search<T>(&self, name: &[u8], mut accept: impl FnMut(usize) -> Option<T>) -> Option<T> {
        let bytes = name.iter().map(|&byte| u32::from(byte));
        // SAFETY: the loader has searched these tables in the same way.
        let word = |table: *const u32, index| unsafe { *table.add(index) } as usize;
        if let Some(table) = self.table(DT_GNU_HASH) {
            let hash = bytes.fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(byte));
            let (count, first, buckets) = (word(table, 0), word(table, 1), 4 + 2 * word(table, 2));
            let start = word(table, buckets + (hash as usize).checked_rem(count)?);
            let after = |&index: &usize| {
                (word(table, buckets + count + index - first) & 1 == 0).then_some(index + 1)
            };
            return std::iter::successors((start != 0).then_some(start), after).find_map(accept);
        }
        let table = self.table(DT_HASH)?;
        let hash = bytes.fold(0u32, |hash, byte| {
            let hash = (hash << 4).wrapping_add(byte);
            (hash ^ (hash >> 24 & 0xf0)) & 0x0fff_ffff
        });
        let count = word(table, 0);
        let start = word(table, 2 + (hash as usize).checked_rem(count)?);
        let chain =
            std::iter::successors(Some(start), |index| Some(word(table, 2 + count + index)));
        chain.take_while(|&index| index != 0).find_map(&mut accept)
    }

    /// The version of `name` that a program linked today would get.
    fn definition(&self, name: &CStr) -> Option<Elf64_Sym> {
        let (symbols, names) =
            (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let versions = self.table::<u16>(DT_VERSYM);
        // SAFETY: the index comes from the object's own hash table.
        self.search(name.to_bytes(), |index| unsafe {
            let symbol = *symbols.add(index);
            let hidden = versions.is_some_and(|versions| *versions.add(index) & VERSYM_HIDDEN != 0);
            let named = CStr::from_ptr(names.add(symbol.st_name as usize)) == name;
            (named && symbol.st_shndx != 0 && !hidden).then_some(symbol)
        })
    }
}

struct Search<'a> {
    name: &'a CStr,
    past_us: bool,
    found: Option<(usize, Elf64_Sym)>,
}

unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    unsafe extern "C" {
        /// Ours, from the linker.
        static _DYNAMIC: [usize; 2];
    }
    // SAFETY: the loader describes a loaded object, and passes on what `find` gave it.
    let (base, headers, search) = unsafe {
        let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
        ((*info).dlpi_addr as usize, headers, &mut *search.cast::<Search>())
    };
    if let Some(header) = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC) {
        let object =
            Object { base, dynamic: base.wrapping_add(header.p_vaddr as usize) as *const _ };
        if search.past_us {
            search.found = object.definition(search.name).map(|symbol| (base, symbol));
        }
        search.past_us |= object.dynamic == &raw const _DYNAMIC;
    }
    search.found.is_some().into()
}

/// The address of `name` in the first object after this one that defines it, or 0.
pub fn find(name: &CStr) -> usize {
    let mut search = Search { name, past_us: false, found: None };
    // SAFETY: `visit` takes a `Search`.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    let address = match search.found {
        // SAFETY: the name is a C string. Only the loader knows how to call a resolver.
        Some((_, symbol)) if symbol.st_info & 0xf == STT_GNU_IFUNC => unsafe {
            libc::dlsym(libc::RTLD_NEXT, name.as_ptr())
        },
        Some((base, symbol)) => base.wrapping_add(symbol.st_value as usize) as *mut c_void,
        None => null_mut(),
    };
    address as usize
}

/// Whether a loaded object has `part` in the name of its file.
pub fn is_loaded(part: &CStr) -> bool {
    unsafe extern "C" fn has(info: *mut dl_phdr_info, _: usize, part: *mut c_void) -> c_int {
        // SAFETY: the loader names a loaded object, and passes on our C string.
        unsafe {
            let (path, last) = ((*info).dlpi_name, libc::strrchr((*info).dlpi_name, b'/'.into()));
            (!libc::strstr(if last.is_null() { path } else { last }, part.cast()).is_null()).into()
        }
    }
    // SAFETY: `has` takes a C string.
    unsafe { libc::dl_iterate_phdr(Some(has), part.as_ptr().cast_mut().cast()) != 0 }
}

/// Whether the next definition of `name` is glibc's own.
pub fn is_glibcs(name: &CStr) -> bool {
    let object = |name| {
        let mut search = Search { name, past_us: false, found: None };
        // SAFETY: `visit` takes a `Search`.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.found.map(|(base, _)| base)
    };
    object(name).is_some_and(|base| Some(base) == object(c"gnu_get_libc_version"))
}
