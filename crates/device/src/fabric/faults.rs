//! Drops, repeats, reorders, damages and delays packets, as a state machine with no socket and no
//! clock.

use softhca_control::debug::fault::Faults;
use softhca_roce::icrc;
use softhca_types::Route;
use std::collections::BTreeMap;
use std::time::Duration;

/// How long a packet that is to be reordered waits for another to pass it.
const REORDER_WAIT: Duration = Duration::from_millis(1);

/// What becomes of one packet.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Verdict {
    copies: usize,
    is_passed: bool,
    /// A random number that chooses the bit to flip.
    damage: Option<u64>,
    delay: Duration,
}

/// The fate of a process's Nth request packet depends only on N and the seed. Responses are counted
/// apart, as their number depends on timing.
pub struct FaultInjector {
    faults: Faults,
    counts: [u64; 2],
}

/// SplitMix64's output function.
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// Whether a fault with this share strikes, given a random number.
pub fn strikes(number: u64, share: f64) -> bool {
    (number >> 11) as f64 / ((1u64 << 53) as f64) < share
}

impl FaultInjector {
    pub fn new(faults: Faults) -> FaultInjector {
        FaultInjector { faults, counts: [0; 2] }
    }

    pub fn roll(&mut self, is_request: bool) -> Verdict {
        let (faults, count) = (&self.faults, &mut self.counts[usize::from(is_request)]);
        *count += 1;
        // Each fault has its own number, so that adding one does not move the others.
        let packet = mix(mix(faults.seed) ^ (*count << 1 | u64::from(is_request)));
        let [lost, repeated, passed, damaged, late, bit] =
            std::array::from_fn(|which| mix(packet.wrapping_add(which as u64)));
        let copies = 1 + usize::from(strikes(repeated, faults.duplicate));
        Verdict {
            copies: if strikes(lost, faults.drop) { 0 } else { copies },
            is_passed: strikes(passed, faults.reorder),
            damage: strikes(damaged, faults.corrupt).then_some(bit),
            delay: if strikes(late, faults.delay) { faults.delay_time } else { Duration::ZERO },
        }
    }
}

/// Flips a bit that the receiver's check will notice, as the full ICRC of hardware would.
fn damage(route: &Route, packet: &mut [u8], choice: u64) {
    let (bits, mut checker) = (8 * packet.len(), icrc::Checker::default());
    for bit in (0..bits).map(|step| (choice as usize % bits + step) % bits) {
        packet[bit / 8] ^= 1 << (bit % 8);
        if !checker.is_valid(route, 0, packet) {
            return;
        }
        packet[bit / 8] ^= 1 << (bit % 8);
    }
}

/// The packets of one link that have yet to go.
#[derive(Default)]
pub struct DelayLine {
    /// By the time at which each is due, then by its number.
    packets: BTreeMap<(Duration, u64), (Route, Vec<u8>)>,
    count: u64,
    /// The packet that waits to be passed.
    yielding: Option<(Duration, u64)>,
}

impl DelayLine {
    pub fn len(&self) -> usize {
        self.packets.len()
    }

    fn insert(&mut self, due: Duration, packet: (Route, Vec<u8>)) -> (Duration, u64) {
        self.count += 1;
        self.packets.insert((due, self.count), packet);
        (due, self.count)
    }

    /// Takes a packet whose ICRC is filled in.
    pub fn push(&mut self, route: &Route, packet: &[u8], fate: Verdict, now: Duration) {
        for copy in 0..fate.copies {
            let (mut packet, due) = ((*route, packet.to_vec()), now + fate.delay);
            fate.damage.inspect(|&choice| damage(route, &mut packet.1, choice));
            match self.yielding.take().and_then(|key| self.packets.remove_entry(&key)) {
                Some(((latest, _), passed)) => {
                    self.insert(due, packet);
                    self.insert(due.max(latest - REORDER_WAIT), passed);
                }
                None if fate.is_passed && copy + 1 == fate.copies => {
                    self.yielding = Some(self.insert(due + REORDER_WAIT, packet))
                }
                None => _ = self.insert(due, packet),
            }
        }
    }

    /// When the next packet is due.
    pub fn due(&self) -> Option<Duration> {
        self.packets.first_key_value().map(|(key, _)| key.0)
    }

    /// Offers `send` each packet that is due, until it declines one.
    pub fn release(&mut self, now: Duration, mut send: impl FnMut(&Route, &[u8]) -> bool) {
        while let Some(next) = self.packets.first_entry()
            && next.key().0 <= now
            && send(&next.get().0, &next.get().1)
        {
            next.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;

    fn route() -> Route {
        let gid = Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets();
        Route { source: gid, destination: gid, ..zerocopy::FromZeros::new_zeroed() }
    }

    /// Sends packet N at N microseconds. Returns when each comes out, and its number if it is
    /// intact.
    fn pass(spec: &str, count: u16) -> Vec<(u64, Option<u16>)> {
        let (mut injector, mut line) =
            (FaultInjector::new(spec.parse().unwrap()), DelayLine::default());
        let mut seen = Vec::new();
        for number in (0..count).map(Some).chain([None; 5000]).enumerate() {
            let (now, mut packet) = (number.0 as u64, [0; 32]);
            if let Some(number) = number.1 {
                packet[..2].copy_from_slice(&number.to_ne_bytes());
                icrc::seal(&route(), 0, &mut packet);
                line.push(&route(), &packet, injector.roll(true), Duration::from_micros(now));
            }
            line.release(Duration::from_micros(now), |route, packet| {
                let is_intact = icrc::Checker::default().is_valid(route, 0, packet);
                seen.push((now, is_intact.then(|| u16::from_ne_bytes([packet[0], packet[1]]))));
                true
            });
        }
        seen
    }

    #[test]
    fn each_fault_does_what_it_says() {
        let numbers = |spec| pass(spec, 3).into_iter().map(|seen| seen.1).collect::<Vec<_>>();
        assert_eq!(numbers("seed=1"), [0, 1, 2].map(Some));
        assert_eq!(numbers("drop=1"), []);
        assert_eq!(numbers("duplicate=1"), [0, 0, 1, 1, 2, 2].map(Some));
        assert_eq!(pass("reorder=1", 3), [(1, Some(1)), (1, Some(0)), (1002, Some(2))]);
        assert_eq!(pass("delay=2ms", 2), [(2000, Some(0)), (2001, Some(1))]);
        assert!(pass("corrupt=1", 2000).iter().map(|seen| seen.1).eq([None; 2000]));
    }

    #[test]
    fn the_seed_chooses_the_packets_and_the_share_their_number() {
        let [first, again, other] =
            [1, 1, 2].map(|seed| pass(&format!("drop=0.1,seed={seed}"), 10_000));
        assert!(first == again && first != other);
        assert!([first, other].iter().all(|seen| (8900..9100).contains(&seen.len())));
    }
}
