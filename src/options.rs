//! What the debugging options ask of this process.

use rustix::io::Errno;
use softhca_control::debug::fault::Faults;
use softhca_control::debug::{
    CHECK_VARIABLE, Check, FAULT_VARIABLE, LOG_VARIABLE, LogLevel, capture_path, process_log,
};
use softhca_control::fabric::{
    ADDR_VARIABLE, ADOPT_VARIABLE, EFA_VARIABLE, FABRIC_VARIABLE, NETDEV_VARIABLE, PCI_DEVICES,
    PCI_VARIABLE, RUNTIME_DIR_VARIABLE, TAGS_VARIABLE, VHOST_USER_VARIABLE, WIRE_VARIABLE,
};
use softhca_control::host::Choices;
use softhca_control::setting::{Adopt, from_variable};
use softhca_control::{host, setting};
use softhca_device::Diagnostics;
use softhca_driver::Place;
use softhca_os::fork::PerProcess;
use softhca_os::log::Level;
use softhca_types::Result;
use softhca_types::reason::EXPLAINS_CALLS;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

/// With what was wrong in the variables, if anything.
static SETTINGS: LazyLock<(Check, Faults, Option<String>)> = LazyLock::new(|| {
    mention_late_variables();
    let read = || {
        from_variable::<LogLevel>(LOG_VARIABLE)?;
        Ok((from_variable(CHECK_VARIABLE)?, from_variable(FAULT_VARIABLE)?, None))
    };
    read().unwrap_or_else(|problem| (Check::Off, Faults::default(), Some(problem)))
});

/// The variables that choose a fabric are read by the command alone.
fn mention_late_variables() {
    let here = host::name();
    let Some(chosen) = Choices::all().find(|choices| choices.host == here) else { return };
    for name in
        [FABRIC_VARIABLE, NETDEV_VARIABLE, ADDR_VARIABLE, EFA_VARIABLE, RUNTIME_DIR_VARIABLE]
    {
        if let Some(value) = setting::variable(name)
            && !chosen.include(name.as_ref(), &value)
        {
            let value = value.display();
            let advice = "set it before `softhca run` or `softhca env`";
            let log = Some(process_log()).filter(|log| log.is_on(Level::Error));
            log.inspect(|log| {
                log.print(format_args!("{name}={value} has no effect here; {advice}"))
            });
        }
    }
}

/// Call it before a device is opened.
pub fn start() -> Result<()> {
    if let Some(problem) = &SETTINGS.2 {
        process_log().print(problem);
        return Err(Errno::INVAL);
    }
    EXPLAINS_CALLS.store(process_log().is_on(Level::Info), Relaxed);
    Ok(())
}

/// Where the device is, if the provider is to be its virtio driver.
pub fn virtio() -> Option<&'static Place> {
    static PLACE: LazyLock<Option<Place>> = LazyLock::new(|| {
        let function = |address| Place::Pci(Path::new(PCI_DEVICES).join(address));
        let socket = setting::variable(VHOST_USER_VARIABLE).map(|path| Place::Socket(path.into()));
        socket.or_else(|| setting::variable(PCI_VARIABLE).map(function))
    });
    PLACE.as_ref()
}

pub fn adoption() -> Result<Adopt> {
    match virtio() {
        // A back end reaches only what has been adopted. A guest's pages are pinned where they are.
        Some(Place::Socket(_)) => return Ok(Adopt::Always),
        Some(Place::Pci(_)) => return Ok(Adopt::Never),
        None => {}
    }
    let adopt =
        from_variable::<Adopt>(ADOPT_VARIABLE).inspect_err(|problem| process_log().print(problem));
    adopt.or(Err(Errno::INVAL))
}

/// Whether `--wire` is on, or an option that implies it.
pub fn wants_packets() -> bool {
    let word = setting::variable(WIRE_VARIABLE).unwrap_or_default();
    softhca_control::fabric::wants_wire(&word.to_string_lossy())
        || faults().need_packets()
        || capture_path().is_some()
}

pub fn traffic_tags() -> Vec<u64> {
    let list = setting::variable(TAGS_VARIABLE).unwrap_or_default();
    list.to_string_lossy().split(',').filter_map(|tag| tag.parse().ok()).collect()
}

pub fn faults() -> &'static Faults {
    &SETTINGS.1
}

/// A forked child counts its requests afresh.
pub fn diagnostics() -> Arc<Diagnostics> {
    static MADE: PerProcess<OnceLock<Arc<Diagnostics>>> = PerProcess::new();
    let (log, check, requests) = (process_log(), SETTINGS.0, 0.into());
    let make = || Diagnostics {
        log: log.clone(),
        check,
        faults: faults().clone(),
        capture: capture_path(),
        requests,
    };
    MADE.get().get_or_init(|| Arc::new(make())).clone()
}
