//! The `softhca` command.

#![deny(unsafe_code)]

mod cluster;
mod completions;
#[expect(unsafe_code, reason = "it forks, and sheds what it inherits")]
mod daemon;
mod debugging;
#[expect(unsafe_code, reason = "it calls libibverbs")]
mod doctor;
mod driver;
mod environment;
mod launch;
mod libraries;
#[expect(unsafe_code, reason = "it leaves its namespaces")]
mod mount;
mod options;
mod port;
mod running;
mod serve;
#[expect(unsafe_code, reason = "it masks and raises signals")]
mod signals;
#[expect(unsafe_code, reason = "it runs before `main`")]
mod sigpipe;
mod status;
mod traffic;
mod typed;
mod vhost_user;

use clap::{CommandFactory, Parser, Subcommand};
use debugging::Debugging;
use driver::Driver;
use options::Options;
use softhca_control::fabric::{PCI_VARIABLE, VHOST_USER_VARIABLE};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

/// Our own failures, kept apart from the usual statuses of a command, as `env` does.
const FAILED: u8 = 125;

/// An RDMA device in userspace: no NIC, no kernel module, no root.
#[derive(Parser)]
#[command(name = "softhca", version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command with softhca0 visible
    Run {
        /// Fail if the command moves no data through the device, as when it falls back to TCP
        #[arg(long)]
        expect_traffic: bool,
        /// Show the devices under /sys and /dev through a mount namespace, for static and Go programs
        #[arg(long)]
        mount: bool,
        #[command(flatten)]
        options: RunOptions,
        #[command(flatten)]
        driver: Driver,
        /// The command and its arguments
        #[arg(required = true, trailing_var_arg = true, help_heading = None)]
        command: Vec<OsString>,
    },
    /// Print shell commands that make softhca0 visible: eval "$(softhca env)"
    Env {
        #[command(flatten)]
        options: RunOptions,
        #[command(flatten)]
        driver: Driver,
    },
    /// Make a cluster of nodes with RoCEv2 devices, and run a command on node0
    Cluster(cluster::Arguments),
    /// In a cluster, run a command on a node
    Exec(cluster::exec::Arguments),
    #[command(flatten)]
    Break(cluster::faults::Change),
    /// Hold a fabric in the foreground, for containers to share
    Serve(Options),
    /// Serve virtual machines as a vhost-user RDMA device, each as a member of a fabric
    VhostUser(vhost_user::Arguments),
    /// Check that softhca works here, and say how to fix what does not
    Doctor(Options),
    /// Show a fabric's devices, processes, QPs, regions and counters
    Status(status::Arguments),
    /// Take a running fabric's ports down or up, or change their MTU
    #[command(subcommand)]
    Port(port::Change),
    /// Print the script that completes this command in a shell
    Completions {
        /// bash, zsh, fish, elvish or powershell
        #[arg(value_parser = completions::shell)]
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    Probe { probe: doctor::probe::Probe, provider: PathBuf },
    #[command(hide = true)]
    Service { dir: PathBuf },
    #[command(hide = true)]
    Guest { dir: PathBuf, listener: i32 },
}

#[derive(clap::Args)]
struct RunOptions {
    #[command(flatten)]
    fabric: Options,
    #[command(flatten)]
    debugging: Debugging,
    /// The variables of a virtio device.
    #[arg(skip)]
    driver: Vec<(&'static str, OsString)>,
}

impl RunOptions {
    fn with(mut self, driver: &Driver) -> anyhow::Result<RunOptions> {
        self.driver = driver.prepare(&mut self)?;
        Ok(self)
    }

    fn variables(&self) -> anyhow::Result<BTreeMap<OsString, OsString>> {
        let debugging = self.debugging.prepare()?;
        let chosen = environment::prepare(&self.fabric)?.into_iter().chain(debugging);
        let none = [VHOST_USER_VARIABLE, PCI_VARIABLE].map(|name| (name, OsString::new()));
        let chosen = chosen.chain(none).chain(self.driver.clone());
        Ok(environment::with_record(chosen))
    }
}

fn run(
    options: &RunOptions,
    words: &[OsString],
    mount: bool,
    expect_traffic: bool,
) -> anyhow::Result<ExitCode> {
    let mut command = launch::command(words);
    command.envs(options.variables()?);
    if mount {
        mount::show(&options.fabric)?;
    }
    if expect_traffic {
        return traffic::run(options, command, words);
    }
    sigpipe::pass_on(&mut command);
    Ok(ExitCode::from(launch::refuse(io::stderr(), words, &command.exec())))
}

fn print_environment(options: &RunOptions) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    for (name, value) in options.variables()? {
        let pieces: Vec<_> = value.as_bytes().split(|&byte| byte == b'\'').collect();
        write!(script, "export {}='", name.display())?;
        script.extend(pieces.join(&br"'\''"[..]));
        script.extend(b"'\n");
    }
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

fn act() -> anyhow::Result<ExitCode> {
    if cluster::ssh::is_our_name() {
        return cluster::ssh::main();
    }
    match typed::parse::<Arguments>().action {
        Action::Run { expect_traffic, mount, options, driver, command } => {
            let advice = "the back end has the counters: see `softhca status` there";
            anyhow::ensure!(!(expect_traffic && driver.is_chosen()), "--expect-traffic: {advice}");
            run(&options.with(&driver)?, &command, mount, expect_traffic)
        }
        Action::Cluster(arguments) => cluster::run(arguments),
        Action::Exec(arguments) => Ok(cluster::exec::main(arguments)),
        Action::Break(change) => cluster::faults::apply(change).map(|()| ExitCode::SUCCESS),
        Action::Status(arguments) => status::print(&arguments).map(|()| ExitCode::SUCCESS),
        Action::Port(change) => port::apply(&change).map(|()| ExitCode::SUCCESS),
        Action::Serve(options) => serve::run(&options).map(|()| ExitCode::SUCCESS),
        Action::Env { options, driver } => print_environment(&options.with(&driver)?),
        Action::VhostUser(arguments) => vhost_user::listen(&arguments).map(|()| ExitCode::SUCCESS),
        Action::Guest { dir, listener } => {
            vhost_user::serve_guest(&dir, listener).map(|()| ExitCode::SUCCESS)
        }
        Action::Doctor(options) => Ok(doctor::run(&options)),
        Action::Completions { shell } => {
            Ok(completions::print(shell, &Arguments::command()).map(|()| ExitCode::SUCCESS)?)
        }
        Action::Probe { probe, provider } => Ok(probe.run(&provider)),
        Action::Service { dir } => daemon::start(&dir).map(|()| ExitCode::SUCCESS),
    }
}

fn main() -> ExitCode {
    act().unwrap_or_else(|error| {
        eprintln!("softhca: {error:#}");
        ExitCode::from(FAILED)
    })
}
