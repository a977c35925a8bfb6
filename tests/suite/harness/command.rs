//! Describes a command to run in a sandbox: unprivileged, in a clean environment, with a time-out.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};

use super::sandbox::NOBODY;
use super::{Output, Process, Sandbox, TIMEOUT, is_root};

pub(super) const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

/// Passed on to every command: see tests/c/support/rounds.h.
const ROUNDS: &str = "SOFTHCA_TEST_ROUNDS";
const SEED: &str = "SOFTHCA_TEST_SEED";

#[derive(Clone)]
#[must_use]
pub struct Cmd<'a> {
    pub(super) sandbox: &'a Sandbox,
    launcher: Vec<OsString>,
    /// The flags for `softhca run`, or `None` to run the program directly.
    run_flags: Option<Vec<String>>,
    words: Vec<OsString>,
    env: BTreeMap<String, OsString>,
    timeout: Duration,
    keep_user: bool,
}

impl<'a> Cmd<'a> {
    pub(super) fn new(
        sandbox: &'a Sandbox,
        program: &OsStr,
        run_flags: Option<Vec<String>>,
    ) -> Self {
        let bin = sandbox.bin_dir();
        let seeding = [ROUNDS, SEED].map(|name| Some((name.into(), std::env::var_os(name)?)));
        let env: BTreeMap<String, _> = seeding.into_iter().flatten().collect();
        // A long run has a second more for each round.
        let rounds = env.get(ROUNDS).and_then(|rounds| rounds.to_str()?.parse().ok());
        Self {
            sandbox,
            launcher: Vec::new(),
            run_flags,
            words: vec![program.into()],
            env,
            timeout: TIMEOUT + Duration::from_secs(rounds.unwrap_or(0)),
            keep_user: false,
        }
        .env("PATH", format!("{}:{SYSTEM_PATH}", bin.display()))
        .env("SOFTHCA_RUNTIME_DIR", sandbox.runtime_dir())
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Adds flags to `softhca run`.
    pub fn run_flags(mut self, flags: &[&str]) -> Self {
        let all = self.run_flags.as_mut().expect("made by Sandbox::run");
        all.extend(flags.iter().map(|flag| flag.to_string()));
        self
    }

    /// Puts a program that runs its arguments before everything else, `softhca run` included.
    pub fn launched_by(mut self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.launcher.extend(words.into_iter().map(|word| word.as_ref().into()));
        self
    }

    /// Sets a variable. Only PATH, SOFTHCA_RUNTIME_DIR and a seeded run's two are set to begin
    /// with.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.insert(name.into(), value.as_ref().into());
        self
    }

    pub fn env_remove(mut self, name: &str) -> Self {
        self.env.remove(name);
        self
    }

    /// Uses the libibverbs in `prefix/lib`, and prefers the programs in `prefix/bin`.
    pub fn libibverbs(self, prefix: &Path) -> Self {
        let mut path = prefix.join("bin").into_os_string();
        path.push(":");
        path.push(&self.env["PATH"]);
        self.env("PATH", path).env("LD_LIBRARY_PATH", prefix.join("lib"))
    }

    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Runs as the test's own user even if that is root. The runtime folder belongs to the
    /// unprivileged user, so this suits build tools, not `softhca run`.
    pub fn keep_user(mut self) -> Self {
        self.keep_user = true;
        self
    }

    #[track_caller]
    pub fn spawn(self) -> Process<'a> {
        let mut words = self.launcher;
        if let Some(flags) = &self.run_flags {
            words.extend([self.sandbox.bin_dir().join("softhca").into(), "run".into()]);
            words.extend(flags.iter().map(Into::into));
            words.push("--".into());
        }
        words.extend(self.words);

        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_clear().envs(&self.env).current_dir(self.sandbox.dir());
        if let Some(namespace) = self.sandbox.namespace() {
            namespace.enter(&mut command, self.keep_user);
        }
        if is_root() && !self.keep_user {
            // SAFETY: the function only makes system calls.
            unsafe { command.pre_exec(become_nobody) };
        }
        let line = words.join(OsStr::new(" ")).to_string_lossy().into_owned();
        Process::start(self.sandbox, command, line, self.timeout)
    }

    /// Runs to the end, whatever the exit status.
    #[track_caller]
    pub fn output(self) -> Output {
        self.spawn().wait()
    }

    /// Runs to the end, and fails the test unless the exit status is 0.
    #[track_caller]
    pub fn succeeds(self) -> Output {
        self.output().success()
    }
}

/// Not `Command::uid`, which would act before the namespace is entered.
fn become_nobody() -> std::io::Result<()> {
    set_thread_groups(&[])?;
    set_thread_gid(Gid::from_raw(NOBODY))?;
    Ok(set_thread_uid(Uid::from_raw(NOBODY))?)
}
