//! Finds the provider and the preload that belong to this command.
//!
//! A command built with the `bundled` feature carries them and unpacks them on first use. Any
//! other looks beside itself, then in the library folders of the tree it is installed in.

use anyhow::{Context, Result, bail};
use std::path::{Path, PathBuf};
use std::{env, fs, io, process};

const PROVIDER: &str = "libsofthca.so";
const PROVIDER_SONAME: &str = "libsofthca.so.1";
const PRELOAD: &str = "libsofthca_preload.so";

/// Absolute paths of the two libraries.
pub struct Libraries {
    pub provider: PathBuf,
    pub preload: PathBuf,
}

/// The libraries' bytes, as `build.rs` built them.
struct Bundle {
    digest: &'static str,
    provider: &'static [u8],
    preload: &'static [u8],
}

#[cfg(feature = "bundled")]
const BUNDLE: Option<Bundle> = Some(Bundle {
    digest: env!("SOFTHCA_BUNDLE_DIGEST"),
    provider: include_bytes!(concat!(env!("SOFTHCA_BUNDLE_DIR"), "/libsofthca.so")),
    preload: include_bytes!(concat!(env!("SOFTHCA_BUNDLE_DIR"), "/libsofthca_preload.so")),
});
#[cfg(not(feature = "bundled"))]
const BUNDLE: Option<Bundle> = None;

/// Returns the libraries, unpacking them under `runtime_dir` if the command carries them.
pub fn find(runtime_dir: &Path) -> Result<Libraries> {
    if let Some(bundle) = BUNDLE {
        return bundle.unpack(runtime_dir);
    }
    let command = env::current_exe().context("cannot find this command's own path")?;
    let folders = folders_around(&command);
    if let Some(libraries) = folders.iter().find_map(|folder| in_folder(folder)) {
        return Ok(libraries);
    }
    let searched: Vec<_> = folders.iter().map(|folder| folder.to_string_lossy()).collect();
    bail!(
        "cannot find {PROVIDER} and {PRELOAD} (looked in {}).\n\
         To fix this, do one of:\n  \
         - copy both from target/release to the folder that holds this command\n  \
         - install with CMake: cmake -S . -B build && cmake --build build && cmake --install build\n  \
         - add `--features bundled` to `cargo install`, so that the command carries them",
        searched.join(", ")
    )
}

/// The folders that may hold the libraries of `command`, nearest first.
fn folders_around(command: &Path) -> Vec<PathBuf> {
    let beside = command.parent().unwrap_or(command);
    let prefix = beside.parent().unwrap_or(beside);
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    // The CMake build names its library folder, which packagers are free to choose.
    let library_folders = match option_env!("SOFTHCA_LIBDIR") {
        Some(configured) => vec![configured],
        None => vec!["lib", "lib64", &multiarch],
    };
    let mut folders = vec![beside.to_owned()];
    folders.extend(library_folders.into_iter().map(|name| prefix.join(name)));
    folders
}

/// The libraries in `folder`, if it has both: a pair from two places might be of two versions.
fn in_folder(folder: &Path) -> Option<Libraries> {
    let file = |name: &str| Some(folder.join(name)).filter(|path| path.is_file());
    Some(Libraries {
        provider: file(PROVIDER).or_else(|| file(PROVIDER_SONAME))?,
        preload: file(PRELOAD)?,
    })
}

impl Bundle {
    fn unpack(&self, runtime_dir: &Path) -> Result<Libraries> {
        // The digest keeps two versions of the command from sharing files.
        let folder = std::path::absolute(runtime_dir)?.join(format!(".bundle-{}", self.digest));
        let libraries =
            Libraries { provider: folder.join(PROVIDER), preload: folder.join(PRELOAD) };
        fs::create_dir_all(&folder)
            .and_then(|()| refuse_noexec(&folder))
            .and_then(|()| write_once(&libraries.provider, self.provider))
            .and_then(|()| write_once(&libraries.preload, self.preload))
            .with_context(|| {
                format!(
                    "cannot unpack the bundled libraries into {} \
                     (set SOFTHCA_RUNTIME_DIR to use another folder)",
                    folder.display()
                )
            })?;
        Ok(libraries)
    }
}

fn refuse_noexec(folder: &Path) -> io::Result<()> {
    if rustix::fs::statvfs(folder)?.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("its file system is mounted noexec"));
    }
    Ok(())
}

/// Makes `path` appear whole, and never replaces it: commands that start at once race to get here.
fn write_once(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let draft = path.with_extension(format!("draft{}", process::id()));
    let published = fs::write(&draft, bytes).and_then(|()| fs::hard_link(&draft, path));
    // Failing to tidy up is no reason to refuse to run.
    let _ = fs::remove_file(&draft);
    match published {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}
