//! Builds the product and the C programs, at most once however many tests ask at a time.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::SystemTime;

use super::source_dir;

const PRODUCT_SOURCES: [&str; 6] =
    ["Cargo.toml", "Cargo.lock", "build.rs", "providers.map", "src", "crates"];

const C_FLAGS: [&str; 8] = [
    "-std=gnu11",
    "-D_GNU_SOURCE",
    "-O1",
    "-g",
    "-pthread",
    "-Wall",
    "-Werror",
    // OPTIONS() overrides its own defaults.
    "-Wno-override-init",
];

/// A folder inside cargo's target folder, for what is worth keeping between runs.
pub fn cache_dir() -> &'static Path {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR"));
    fs::create_dir_all(dir).unwrap();
    dir
}

/// The folder that holds an up-to-date build: the release, with overflow checks.
pub fn product_dir() -> &'static Path {
    static DIR: OnceLock<PathBuf> = OnceLock::new();
    DIR.get_or_init(|| {
        let target = cache_dir().parent().unwrap();
        let dir = target.join("checked");
        let sources = PRODUCT_SOURCES.map(|name| source_dir().join(name));
        refresh(&dir.join("softhca"), &sources, || {
            run(Command::new(env!("CARGO"))
                .args(["build", "--profile=checked", "--target-dir"])
                .arg(target)
                .current_dir(source_dir()));
        });
        dir
    })
}

/// Compiles `tests/c/NAME.c`, and links it with the support library, `flags` and libibverbs.
pub fn c_program(name: &str, flags: &[&str]) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    (name, flags).hash(&mut hasher);
    let program = cache_dir().join(format!("program-{:x}", hasher.finish()));

    let c_dir = source_dir().join("tests/c");
    let source = c_dir.join(name).with_extension("c");
    let support = support_library();
    let mut inputs = files_ending(source.parent().unwrap(), "h");
    inputs.extend([source.clone(), support.clone(), source_dir().join("include")]);
    refresh(&program, &inputs, || {
        run(compiler()
            .args([&source, &support])
            .arg("-L")
            .arg(product_dir())
            // A sandbox keeps the program and the libraries in one folder.
            .args(["-Wl,-rpath,$ORIGIN", "-Wl,--as-needed"])
            .args(flags)
            .args(["-libverbs", "-o"])
            .arg(&program));
    });
    program
}

fn support_library() -> PathBuf {
    let sources = source_dir().join("tests/c/support");
    let archive = cache_dir().join("libsupport.a");
    refresh(&archive, std::slice::from_ref(&sources), || {
        let objects = cache_dir().join("support");
        let _ = fs::remove_dir_all(&objects);
        let _ = fs::remove_file(&archive);
        fs::create_dir(&objects).unwrap();
        run(compiler().arg("-c").args(files_ending(&sources, "c")).current_dir(&objects));
        run(Command::new("ar").arg("rcs").arg(&archive).args(files_ending(&objects, "o")));
    });
    archive
}

fn compiler() -> Command {
    let mut cc = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    cc.args(C_FLAGS);
    for dir in ["include", "tests/c"] {
        cc.arg("-I").arg(source_dir().join(dir));
    }
    cc
}

/// Calls `make` if `output` is missing or `inputs` have changed since the last call. The lock
/// works between threads (cargo test) and between processes (nextest).
fn refresh(output: &Path, inputs: &[PathBuf], make: impl FnOnce()) {
    let stamp = cache_dir().join(output.file_name().unwrap()).with_extension("stamp");
    let lock = File::options().create(true).append(true).open(&stamp).unwrap();
    lock.lock().unwrap();

    let newest = inputs.iter().map(|path| last_change(path)).max();
    let version = format!("{newest:?}");
    if !output.exists() || fs::read_to_string(&stamp).unwrap() != version {
        make();
        fs::write(&stamp, version).unwrap();
    }
}

fn last_change(path: &Path) -> Option<SystemTime> {
    let own = fs::metadata(path).and_then(|meta| meta.modified()).ok();
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.map(|entry| last_change(&entry.path())).fold(own, Option::max)
}

fn files_ending(dir: &Path, extension: &str) -> Vec<PathBuf> {
    fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|found| found == extension))
        .collect()
}

/// Runs a build tool as the test's own user.
pub(super) fn run(command: &mut Command) {
    let output =
        command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed:\n{stderr}");
}
