//! Which ids hold which ports. Each port space is separate, and none is shared with TCP or UDP.

use super::ids::Handle;
use rustix::io::{Errno, Result};
use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

#[derive(Clone, Copy)]
pub struct Claim {
    pub id: Handle,
    pub ip: IpAddr,
    pub reuse: bool,
    /// False for an IPv6 wildcard that also takes IPv4.
    pub one_family: bool,
}

impl Claim {
    fn covers(&self, ip: IpAddr) -> bool {
        let (ours, ip) = (self.ip.to_canonical(), ip.to_canonical());
        ours == ip || ours.is_unspecified() && (ours.is_ipv4() == ip.is_ipv4() || !self.one_family)
    }

    fn excludes(&self, other: &Claim) -> bool {
        self.id != other.id
            && !(self.reuse && other.reuse)
            && (self.covers(other.ip) || other.covers(self.ip))
    }
}

#[derive(Default)]
pub struct Ports(HashMap<(u16, u16), Vec<Claim>>);

impl Ports {
    /// Takes `port`, or if that is 0 a free one, looking from a place that `random` picks. A second
    /// claim by the same id replaces its first.
    pub fn claim(&mut self, space: u16, port: u16, claim: Claim, random: u32) -> Result<u16> {
        let port = match port {
            0 => {
                let start = EPHEMERAL.start() + (random as usize % EPHEMERAL.len()) as u16;
                let mut ports = (start..=*EPHEMERAL.end()).chain(*EPHEMERAL.start()..start);
                ports
                    .find(|&port| !self.0.contains_key(&(space, port)))
                    .ok_or(Errno::ADDRNOTAVAIL)?
            }
            port => port,
        };
        let claims = self.0.entry((space, port)).or_default();
        if claims.iter().any(|other| other.excludes(&claim)) {
            return Err(Errno::ADDRINUSE);
        }
        claims.retain(|other| other.id != claim.id);
        claims.push(claim);
        Ok(port)
    }

    pub fn release(&mut self, space: u16, port: u16, id: Handle) {
        if let Some(claims) = self.0.get_mut(&(space, port)) {
            claims.retain(|claim| claim.id != id);
            if claims.is_empty() {
                self.0.remove(&(space, port));
            }
        }
    }

    /// The ids whose addresses take requests for `ip`.
    pub fn holders(&self, space: u16, port: u16, ip: IpAddr) -> impl Iterator<Item = Handle> {
        let claims = self.0.get(&(space, port)).into_iter().flatten();
        claims.filter(move |claim| claim.covers(ip)).map(|claim| claim.id)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
