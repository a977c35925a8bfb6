//! `softhca serve`: runs a fabric's service in the foreground, until it is told to stop.

use crate::options::Options;
use crate::signals::Signals;
use crate::{daemon, environment};
use anyhow::{Result, ensure};
use rustix::fd::AsFd;
use softhca_control::fabric::runtime_dir;
use softhca_service::Service;
use std::time::{Duration, Instant};

/// Long enough for an idle service to exit.
const TAKEOVER_WAIT: Duration = Duration::from_secs(3);

pub fn run(options: &Options) -> Result<()> {
    // The first process of a container gets only the signals that it catches.
    let stop = Signals::catch([libc::SIGHUP, libc::SIGINT, libc::SIGTERM])?;
    daemon::suit_a_service();
    let dir = environment::make_fabric_dir(options, &runtime_dir()?)?;
    let (start, name) = (Instant::now(), &options.fabric);
    let service = loop {
        if let Some(service) = Service::bind(&dir)? {
            break service;
        }
        ensure!(
            start.elapsed() < TAKEOVER_WAIT,
            "fabric {name} already has a service; start `softhca serve` before the programs, \
             or choose another --fabric"
        );
        std::thread::sleep(Duration::from_millis(50));
    };
    eprintln!("softhca: serving fabric {name} in {}", dir.display());
    service.run_until(Some(stop.as_fd()))
}
