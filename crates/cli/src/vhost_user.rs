//! `softhca vhost-user`: listens for front ends, and gives each a back end in a process of its own.

use crate::signals::Signals;
use crate::{RunOptions, daemon, environment};
use anyhow::{Context, Result, bail, ensure};
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::Mode;
use rustix::process::{self, Signal, WaitOptions};
use softhca_control::client::Client;
use softhca_control::debug::{CHECK_VARIABLE, FAULT_VARIABLE, capture_path, process_log};
use softhca_control::fabric::{self, WIRE_VARIABLE};
use softhca_control::setting::{from_variable, variable};
use softhca_device::{Config, Diagnostics, Service};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

#[derive(clap::Args)]
#[command(mut_arg("adopt", |flag| flag.hide(true)))]
pub struct Arguments {
    /// The Unix socket to make, for QEMU or `softhca run --vhost-user` to connect to
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,

    #[command(flatten)]
    options: RunOptions,
}

/// A socket's name, which goes with it.
struct Listener(UnixListener, PathBuf);

impl Listener {
    /// It takes the place of a socket that nobody listens on.
    fn bind(path: &Path) -> Result<Listener> {
        if let Ok(found) = fs::symlink_metadata(path) {
            ensure!(found.file_type().is_socket(), "it exists, and is not a socket");
            // A socket of the wrong type finds out without becoming a client.
            match UnixDatagram::unbound()?.connect(path) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path)?
                }
                _ => bail!("another program is listening on it"),
            }
        }
        let mask = process::umask(Mode::from_raw_mode(0o177));
        let bound = UnixListener::bind(path);
        process::umask(mask);
        Ok(Listener(bound?, path.into()))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.1);
    }
}

pub fn listen(Arguments { socket, options }: &Arguments) -> Result<()> {
    ensure!(!options.fabric.efa, "the virtio device cannot stand for EFA; leave out --efa");
    let devices = options.fabric.networked_devices().lines().count();
    ensure!(devices <= 1, "a guest has one device; give one --netdev or --addr");
    let signals = Signals::catch([libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGCHLD])?;
    daemon::suit_a_service();
    // The connection keeps the fabric's service running between guests.
    let (dir, command, _service) = environment::connect(&options.fabric, &fabric::runtime_dir()?)?;
    let variables = options.fabric.device_variables().map(|(name, value)| (name, value.into()));
    let variables: Vec<_> = variables.into_iter().chain(options.debugging.prepare()?).collect();
    let listener =
        Listener::bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    eprintln!(
        "softhca: serving guests of fabric {} on {}",
        options.fabric.fabric,
        socket.display()
    );
    loop {
        match signals.next_or(&listener.0)? {
            Some(caught) if caught.number != libc::SIGCHLD => return Ok(()),
            Some(_) => while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {},
            None => {
                let mut back_end = Command::new(&command);
                back_end.arg("guest").arg(&dir).arg(std::process::id().to_string());
                signals.restore_for(back_end.envs(variables.clone()));
                let accepted = listener.0.accept().map(|(stream, _)| OwnedFd::from(stream));
                if let Err(error) = accepted.and_then(|stream| back_end.stdin(stream).spawn()) {
                    eprintln!("softhca: cannot start a back end: {error}");
                }
            }
        }
    }
}

/// Serves the front end on stdin in the fabric in `dir`, for as long as `listener` lives.
pub fn serve_guest(dir: &Path, listener: i32) -> Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(process::Pid::as_raw(process::getppid()) == listener, "the listener has gone");
    let diagnostics = Arc::new(Diagnostics {
        log: process_log().clone(),
        check: from_variable(CHECK_VARIABLE).map_err(anyhow::Error::msg)?,
        faults: from_variable(FAULT_VARIABLE).map_err(anyhow::Error::msg)?,
        capture: capture_path(),
        requests: 0.into(),
    });
    let config =
        Config { wire: variable(WIRE_VARIABLE).is_some(), diagnostics, ..Config::default() };
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let service = Service::new(Client::connect(dir, &env::current_exe()?)?)?;
    softhca_backend::serve(socket, service, config).context("a guest's back end has stopped")
}
