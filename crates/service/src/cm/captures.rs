//! The files of `--capture`. Each gets all of the fabric's CM messages while a channel that came
//! with it is open.

use crate::port::Mad;
use rustix::fd::OwnedFd;
use softhca_wire::capture::{self, Capture};
use std::collections::BTreeMap;

/// By device and inode, with the channels.
#[derive(Default)]
pub struct Captures(BTreeMap<[u64; 2], (Capture<OwnedFd>, Vec<u64>)>);

impl Captures {
    pub fn add(&mut self, channel: u64, file: OwnedFd) {
        if let Ok(identity) = capture::check(&file) {
            self.0.entry(identity).or_insert((Capture::new(file), Vec::new())).1.push(channel);
        }
    }

    pub fn keep_for(&mut self, is_open: impl Fn(&u64) -> bool) {
        self.0.retain(|_, (_, channels)| {
            channels.retain(&is_open);
            !channels.is_empty()
        });
    }

    pub fn sending(&mut self, mad: impl Fn() -> Mad) {
        self.0.retain(|_, (capture, _)| {
            let Mad { route, packet } = mad();
            capture.sending(&route, &packet).is_ok()
        });
    }

    pub fn received(&mut self, mad: &Mad) {
        self.0.retain(|_, (capture, _)| capture.received(&mad.route, 0, &mad.packet).is_ok());
    }
}
