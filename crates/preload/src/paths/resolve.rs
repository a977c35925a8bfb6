//! Translates between the paths that a program sees and the files of the fabric's view.
//!
//! Nothing here calls libc's file functions or sets errno, and only a guest allocates.

use super::working_folder::{self, Place};
use super::{fabric, fabric_dir};
use libc::{AT_FDCWD, c_int};
use rustix::fd::AsRawFd;
use rustix::fs::{CWD, Mode, OFlags, Stat, stat};
use rustix::io::Errno;
use softhca_control::guest;
use softhca_control::view::{FOLDER, is_own};
use std::ffi::CStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A path that leads into the view has one of these, unless it starts there.
const MARKS: [&CStr; 6] = [c"infiniband", c"5348:", c"softhca", c"rdma_cm", c"uverbs", c"counters"];

/// Whether this process has gone from /sys or /dev into the view. Until then, a descriptor that is
/// in there has come down through the fabric's folder, as in `rm -r`, and `..` must lead back up
/// that way. Relaxed: whoever has such a descriptor has synchronized with its opener.
static HAS_ENTERED: AtomicBool = AtomicBool::new(false);

/// A path on the stack, with a zero after it.
#[derive(Clone, Copy)]
pub struct Text {
    bytes: [u8; 1024],
    len: usize,
}

impl Text {
    /// `None` if it is too long.
    pub fn of(parts: &[&[u8]]) -> Option<Text> {
        let mut text = Text { bytes: [0; _], len: 0 };
        parts.iter().try_for_each(|part| text.push(part)).map(|()| text)
    }

    fn push(&mut self, more: &[u8]) -> Option<()> {
        let end = self.len + more.len();
        *self.bytes.get_mut(end)? = 0;
        self.bytes[self.len..end].copy_from_slice(more);
        self.len = end;
        Some(())
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl std::ops::Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

pub fn contains(path: &CStr, part: &CStr) -> bool {
    // SAFETY: both are C strings.
    !unsafe { libc::strstr(path.as_ptr(), part.as_ptr()) }.is_null()
}

pub fn is_marked(path: &CStr) -> bool {
    MARKS.iter().any(|mark| contains(path, mark))
}

/// The kernel's path for an open file, or for the working folder.
pub fn path_of(fd: c_int) -> Option<Text> {
    let (mut link, mut text) = ([0; 48], Text::of(&[])?);
    match fd {
        AT_FDCWD => write!(&mut link[..], "/proc/thread-self/cwd").ok()?,
        _ => write!(&mut link[..], "/proc/thread-self/fd/{fd}").ok()?,
    }
    let link = CStr::from_bytes_until_nul(&link).ok()?;
    text.len = rustix::fs::readlinkat_raw(CWD, link, &mut text.bytes[..]).ok()?;
    (text.len < text.bytes.len() && text.starts_with(b"/")).then_some(text)
}

/// What the program sees of a path that the kernel has given, if that is in the view.
pub fn shown(real: &[u8]) -> Option<&[u8]> {
    // The fabric's path may have links in it, so only its last name is sure to be there.
    let view = Text::of(&[b"/", fabric_dir()?.file_name()?.as_bytes(), b"/", FOLDER.as_bytes()])?;
    let start = real.windows(view.len()).rposition(|part| part == &*view)?;
    let (folder, rest) = real.split_at(start + view.len());
    rest.starts_with(b"/").then_some(())?;
    // A copy has that name too. A guest cannot come by this way.
    let ours = stat(in_view(b"/")?.as_c_str()).ok()?;
    let found = stat(Text::of(&[folder])?.as_c_str());
    found.map_or_else(|error| error == Errno::ACCESS, |it| is_same(&it, &ours)).then_some(rest)
}

pub fn is_same(one: &Stat, other: &Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}

pub fn in_view(path: &[u8]) -> Option<Text> {
    match guest::entrance(fabric_dir()?) {
        Some(entrance) => Text::of(&[entrance.as_os_str().as_bytes(), path]),
        None => Text::of(&[fabric()?, b"/", FOLDER.as_bytes(), path]),
    }
}

/// The file that stands for an absolute path with no `..` in it.
pub fn backing(path: &[u8]) -> Option<Text> {
    if !is_own(path) {
        return Text::of(&[path]);
    }
    HAS_ENTERED.store(true, Relaxed);
    let file = in_view(path)?;
    // The view has only links for device nodes, and for real ones too.
    let mut target = Text::of(&[])?;
    if path.starts_with(b"/dev/")
        && let Ok(len) = rustix::fs::readlinkat_raw(CWD, file.as_c_str(), &mut target.bytes[..256])
    {
        target.len = len;
        // The folder may be one that another user has put in place of ours.
        return [&b"/dev/null"[..], path].contains(&&*target).then_some(target);
    }
    Some(file)
}

/// As `realpath`, for the same kind of path.
pub fn canonical(path: &[u8]) -> Option<Text> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let file = rustix::fs::open(backing(path)?.as_c_str(), flags, Mode::empty()).ok()?;
    let real = path_of(file.as_raw_fd())?;
    let is_node = is_own(path) && &*real == b"/dev/null";
    Text::of(&[if is_node { path } else { shown(&real).unwrap_or(&real) }])
}

/// Whether `locate` is worth its system calls and its stack.
pub fn may_go_astray(dir: c_int, path: &CStr) -> bool {
    let names_a_top = || contains(path, c"sys/") || contains(path, c"dev/");
    match path.to_bytes().first() {
        None => false,
        Some(b'/') => is_marked(path) && names_a_top(),
        _ if dir != AT_FDCWD => {
            is_marked(path) || HAS_ENTERED.load(Relaxed) && contains(path, c"..")
        }
        _ => match working_folder::place() {
            Place::Inside => true,
            Place::Near => is_marked(path),
            Place::Far => is_marked(path) && names_a_top(),
        },
    }
}

/// Where `path` leads from `dir`, as the program sees it, if the kernel would go astray.
pub fn locate(dir: c_int, path: &CStr) -> Option<Text> {
    let may_be_inside = dir == AT_FDCWD || HAS_ENTERED.load(Relaxed);
    fabric()?;
    let (mut here, bytes) = (Text::of(&[])?, path.to_bytes());
    if !bytes.starts_with(b"/") {
        let start = path_of(dir)?;
        let inside = shown(&start).filter(|shown| may_be_inside && is_own(shown));
        (inside.is_some() || is_marked(path)).then_some(())?;
        here.push(inside.unwrap_or(start.strip_suffix(b"/").unwrap_or(&start)))?;
    }
    let mut has_been_inside = is_own(&here);
    for name in bytes.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => {
                // The parent of where the links so far have led.
                let folder = canonical(&Text::of(&[&here, b"/"])?)?;
                here = Text::of(&[&folder[..folder.iter().rposition(|&byte| byte == b'/')?]])?;
            }
            _ => here.push(b"/").and_then(|()| here.push(name))?,
        }
        has_been_inside |= is_own(&here);
    }
    if here.is_empty() || bytes.ends_with(b"/") || bytes.ends_with(b"/.") {
        here.push(b"/")?;
    }
    has_been_inside.then_some(here)
}
