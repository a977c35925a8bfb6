//! Finds a fabric that is already running, for the commands that must not start one.

use crate::environment::fabric_dir;
use crate::options::Options;
use anyhow::Result;
use softhca_control::client::Client;
use softhca_control::fabric::DEVICES_FILE;
use softhca_control::fabric::runtime_dir;
use std::fs;
use std::path::Path;

pub fn service(options: &Options) -> Result<Option<Client>> {
    Ok(Client::visit(&fabric_dir(options, &runtime_dir()?))?)
}

fn host_of(dir: &Path) -> Option<&str> {
    softhca_control::host::of_path(dir.file_name()?)
}

/// The flags that choose the fabric in `dir`, if it has a service.
fn flags_of(dir: &Path) -> Option<String> {
    let mut lock = fs::File::open(dir.join("lock")).ok()?;
    // A look at its socket would keep an idle service alive.
    let pid: u32 = std::io::read_to_string(&mut lock).ok()?.trim().parse().ok()?;
    Path::new(&format!("/proc/{pid}")).exists().then_some(())?;
    let name = dir.file_name()?.to_str()?.split('@').next()?;
    let devices = fs::read_to_string(dir.join(DEVICES_FILE)).ok()?;
    let flags = devices.lines().fold(format!("--fabric {name}"), |all, one| all + " --" + one);
    Some(flags.as_bytes().escape_ascii().to_string())
}

/// Says that the chosen fabric is not running, and which others are.
pub fn absence(options: &Options) -> Result<String> {
    let runtime = runtime_dir()?;
    let chosen = fabric_dir(options, &runtime);
    let mut others: Vec<_> = (fs::read_dir(runtime)?.flatten().map(|entry| entry.path()))
        .filter(|dir| *dir != chosen && host_of(dir) == host_of(&chosen))
        .filter_map(|dir| flags_of(&dir))
        .collect();
    others.sort();
    let mut text = format!("nothing is running in fabric {}", options.fabric);
    if !others.is_empty() {
        text += &format!("; other flags would find something:\n  {}", others.join("\n  "));
    }
    Ok(text)
}
