//! Readies a fabric, and works out the variables that lead stock libibverbs to it.

use crate::libraries::{self, Libraries};
use crate::options::Options;
use anyhow::{Context, Result, ensure};
use softhca_control::client::Client;
use softhca_control::fabric::{self, ADOPT_VARIABLE, COMMAND_VARIABLE, DIR_VARIABLE, SYSFS};
use softhca_control::fabric::{DEVICES_FILE, short_hash};
use softhca_control::fabric::{
    DRIVERS_VARIABLE, FABRIC_VARIABLE, RUNTIME_DIR_VARIABLE, SYSFS_VARIABLE,
};
use softhca_control::host::{self, Choices};
use softhca_control::setting;
use softhca_types::limits::ABI_NUMBERS;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

const PRELOAD: &str = "libsofthca_preload.so";
const DRIVER: &str = "libsofthca";
/// Unless it is 0, libfabric leaves EFA aside for peers on its own host.
const LIBFABRIC_SHM: &str = "FI_EFA_ENABLE_SHM_TRANSFER";
const IBV_SYSFS_PATH_MAX: usize = 256;

/// Makes a folder of links to the libraries, under the names that libibverbs asks for. Those end
/// in its ABI number. Unknown numbers get a link too, so that the provider can say why it declines.
fn link_libraries(runtime: &Path, libraries: &Libraries) -> Result<PathBuf> {
    let name = format!("links-{:016x}@{}", short_hash(&libraries.provider), host::name());
    let dir = runtime.join(name);
    fabric::make_private(&dir)?;
    let drivers = ABI_NUMBERS.map(|abi| (format!("{DRIVER}-rdmav{abi}.so"), &libraries.provider));
    for (name, target) in drivers.chain([(PRELOAD.into(), &libraries.preload)]) {
        match symlink(target, dir.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(error)
                    .with_context(|| format!("cannot make links in {}", dir.display()));
            }
            _ => {}
        }
    }
    Ok(dir)
}

fn has_separator(path: &Path, separators: &[u8]) -> bool {
    path.as_os_str().as_bytes().iter().any(|byte| separators.contains(byte))
}

/// The list in `variable`, with `ours` in place of any entry that an outer run added.
fn add_to_list(variable: &str, separators: &[u8], ours: &Path) -> Result<OsString> {
    ensure!(
        !has_separator(ours, separators),
        "{variable} cannot hold {}; set SOFTHCA_RUNTIME_DIR to a path without spaces, colons or semicolons",
        ours.display()
    );
    let old = env::var_os(variable).unwrap_or_default();
    let mut entries: Vec<_> = (old.as_bytes().split(|byte| separators.contains(byte)))
        .map(OsStr::from_bytes)
        .filter(|entry| !entry.is_empty() && Path::new(entry).file_name() != ours.file_name())
        .collect();
    // Last, because sanitizers insist on coming first.
    entries.push(ours.as_os_str());
    Ok(entries.join(OsStr::new(":")))
}

/// The folder of the fabric that the options choose.
pub fn fabric_dir(options: &Options, runtime: &Path) -> PathBuf {
    let devices = options.devices();
    let variant =
        if devices.is_empty() { String::new() } else { format!("+{:016x}", short_hash(&devices)) };
    runtime.join(format!("{}@{}{variant}", options.fabric, host::name()))
}

/// libibverbs passes over a device whose path does not fit its `ibv_device`.
fn check_length(dir: &Path) -> Result<()> {
    let longest = dir.join(SYSFS).join("class/infiniband_verbs/uverbs99");
    let excess = (longest.as_os_str().len() + 1).saturating_sub(IBV_SYSFS_PATH_MAX);
    ensure!(
        excess == 0,
        "the path {} is too long for libibverbs, by {excess}; set {RUNTIME_DIR_VARIABLE} to a shorter one",
        dir.display()
    );
    Ok(())
}

/// Writes nothing if it can, so that a fabric that exists still works in a full folder.
fn list_devices(dir: &Path, devices: &str) -> io::Result<()> {
    let list = dir.join(DEVICES_FILE);
    if fs::read_to_string(&list).is_ok_and(|old| old == devices) {
        return Ok(());
    }
    // A service that is starting must never see half of the list.
    let unique = short_hash((std::process::id(), std::time::SystemTime::now()));
    let draft = list.with_extension(format!("{unique:x}"));
    let written = fs::write(&draft, devices).and_then(|()| fs::rename(&draft, list));
    written.inspect_err(|_| _ = fs::remove_file(&draft))
}

/// Readies the fabric's folder for a service.
pub fn make_fabric_dir(options: &Options, runtime: &Path) -> Result<PathBuf> {
    let dir = fabric_dir(options, runtime);
    check_length(&dir)?;
    fabric::make_private(&dir)?;
    list_devices(&dir, &options.devices())
        .with_context(|| format!("cannot write in {}", dir.display()))?;
    Ok(dir)
}

/// Starts the fabric's service if need be. Returns the fabric's folder, this executable and a
/// connection.
pub fn connect(options: &Options, runtime: &Path) -> Result<(PathBuf, PathBuf, Client)> {
    let dir = make_fabric_dir(options, runtime)?;
    let command = env::current_exe().context("cannot find this executable")?;
    let client = Client::connect(&dir, &command)?;
    Ok((dir, command, client))
}

/// Starts the fabric's service if need be, and returns the variables that a program needs.
pub fn prepare(options: &Options) -> Result<Vec<(&'static str, OsString)>> {
    let runtime = fabric::runtime_dir()?;
    let libraries = libraries::find(&runtime)?;
    let links = link_libraries(&runtime, &libraries)?;
    // The real path still works after the program has changed its user.
    let preload = if has_separator(&libraries.preload, b": ") {
        links.join(PRELOAD)
    } else {
        libraries.preload
    };

    let (dir, command, _) = connect(options, &runtime)?;
    let variables = [
        ("LD_PRELOAD", add_to_list("LD_PRELOAD", b": ", &preload)?),
        (DRIVERS_VARIABLE, add_to_list(DRIVERS_VARIABLE, b":;", &links.join(DRIVER))?),
        (SYSFS_VARIABLE, dir.join(SYSFS).into()),
        (ADOPT_VARIABLE, options.adopt.name().into()),
        (COMMAND_VARIABLE, command.into()),
        (DIR_VARIABLE, dir.into()),
        (FABRIC_VARIABLE, options.fabric.clone().into()),
    ];
    let avoids_shm = options.efa && setting::variable(LIBFABRIC_SHM).is_none();
    Ok(variables
        .into_iter()
        .chain(avoids_shm.then(|| (LIBFABRIC_SHM, "0".into())))
        .chain(options.device_variables().map(|(name, value)| (name, value.into())))
        .collect())
}

/// What `softhca run` chose on other hosts, as far as a launcher has brought it here.
pub fn choices_elsewhere() -> impl Iterator<Item = Choices> {
    let here = host::name();
    Choices::all().filter(move |choices| choices.host != here)
}

/// Adds the variable that makes `chosen` outrank what a launcher forwards, and empties those of
/// other hosts, which have had their effect.
pub fn with_record(
    chosen: impl Iterator<Item = (&'static str, OsString)>,
) -> BTreeMap<OsString, OsString> {
    let mut variables: BTreeMap<_, _> = chosen.map(|(name, value)| (name.into(), value)).collect();
    let runtime = env::var_os(RUNTIME_DIR_VARIABLE).unwrap_or_default();
    let values = variables.clone().into_iter().chain([(RUNTIME_DIR_VARIABLE.into(), runtime)]);
    let own = Choices { host: host::name(), values: values.collect() };
    variables.insert(own.variable().into(), own.text().into());
    variables.extend(choices_elsewhere().map(|theirs| (theirs.variable().into(), "".into())));
    variables
}
