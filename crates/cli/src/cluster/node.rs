//! A node's first process. It readies the node, then opens a session for each caller.

use super::files::{self, BIN, HOSTFILE, RUNTIME};
use super::layout::{Node, SHM, path};
use super::namespaces::{self, set_variable};
use super::protocol::{Channel, outcome};
use super::session;
use crate::signals::Signals;
use crate::{FAILED, RunOptions, environment};
use anyhow::{Context, Result};
use rustix::process::{WaitOptions, wait};
use rustix::thread::UnshareFlags;
use softhca_control::client::Client;
use softhca_control::fabric::RUNTIME_DIR_VARIABLE;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::{env, fs, process};

/// Each is set unless the caller has set it.
const DEFAULTS: &[(&str, &str)] = &[
    // Open MPI, releases 4 and 5, would fill node0's cores first, and bind every node's first rank
    // to the same core.
    ("OMPI_MCA_rmaps_base_mapping_policy", "node"),
    ("PRTE_MCA_rmaps_default_mapping_policy", "node"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    // Its folders are named after the host and the process id, which two clusters have in common.
    ("OMPI_MCA_orte_tmpdir_base", SHM),
    ("PRTE_MCA_prte_tmpdir_base", SHM),
    // It uses UCX only on devices that it knows, and Debian's settings rule UCX out.
    ("OMPI_MCA_pml_ucx_devices", "any"),
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml", ""),
];

/// Only the NIC that has an address answers for it, and it may be reached from any subnet.
const SYSCTLS: [(&str, &str); 2] = [("arp_ignore", "1"), ("rp_filter", "2")];

fn set_variables(node: Node) -> Result<()> {
    let old_path = env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    set_variable(
        "PATH",
        env::join_paths([path(BIN)].into_iter().chain(env::split_paths(&old_path)))?,
    );
    set_variable(RUNTIME_DIR_VARIABLE, path(RUNTIME));
    set_variable("SOFTHCA_HOSTFILE", path(HOSTFILE));
    set_variable("SOFTHCA_NODE", node.to_string());
    if env::var_os("HOSTNAME").is_some() {
        set_variable("HOSTNAME", node.to_string());
    }
    let unset = DEFAULTS.iter().filter(|(name, _)| env::var_os(name).is_none());
    unset.for_each(|(name, value)| set_variable(name, value));
    Ok(())
}

struct Ready {
    fabric: PathBuf,
    /// Keeps the service, with its counters and the states of its ports.
    _service: Client,
    listener: UnixListener,
}

fn boot(node: Node, options: &RunOptions) -> Result<Ready> {
    namespaces::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC)?;
    rustix::system::sethostname(node.to_string().as_bytes()).context("cannot set the host name")?;
    files::mount_own(node)?;
    for (name, value) in SYSCTLS {
        fs::write(format!("/proc/sys/net/ipv4/conf/all/{name}"), value)
            .with_context(|| format!("cannot set {name}"))?;
    }
    set_variables(node)?;
    let (fabric, _, _service) = environment::connect(&options.fabric, &path(RUNTIME))?;
    options.variables()?.into_iter().for_each(|(name, value)| set_variable(name, value));
    Ok(Ready { fabric, _service, listener: UnixListener::bind(node.socket())? })
}

fn serve(listener: UnixListener, signals: &Signals) -> Result<()> {
    namespaces::withhold_descriptors();
    loop {
        if signals.next_or(&listener)?.is_some() {
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        } else if let Ok((caller, _)) = listener.accept()
            && let Ok(None) = namespaces::fork()
        {
            drop(listener);
            session::serve_caller(&Channel(caller), signals);
        }
    }
}

/// Tells `switch` its fabric's folder when it is ready. The node that is given the `console` runs
/// the cluster's command.
pub fn main(
    node: Node,
    options: &RunOptions,
    signals: &Signals,
    switch: Channel,
    console: Option<Channel>,
) -> ! {
    let run = || {
        let Ready { fabric, _service, listener } = match boot(node, options) {
            Ok(ready) => ready,
            Err(error) => return switch.send(&outcome::<PathBuf>(Err(error))),
        };
        if let Some(console) = console
            && namespaces::fork()?.is_none()
        {
            drop((listener, switch));
            session::serve_console(&console, signals);
        }
        switch.send(&outcome(Ok(fabric)))?;
        serve(listener, signals)
    };
    if let Err(error) = run() {
        eprintln!("softhca: {node}: {error:#}");
    }
    process::exit(FAILED.into())
}
