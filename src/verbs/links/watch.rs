//! The progress thread's part in taking packets.

use super::{Links, Listener, SHARE};
use crate::sys::{now, ready_tokens};
use crate::verbs::waiting::pause_while_polled;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

// In nanoseconds: how long the thread stays when it was needed, and how long it expects more after
// a long batch.
const STAY: u64 = 50_000_000;
const EXPECT_MORE: u64 = 40_000;
const LONG_BATCH: usize = 16 << 10;

/// The thread's memory between its turns.
#[derive(Default)]
pub struct Watch {
    polls: u32,
    polled_ticks: u32,
    stay_until: u64,
    /// Whether a socket could not be watched again, and must be looked at on every tick.
    is_blind: bool,
}

impl Links {
    /// The thread's turn. Returns how long it may stand back, or `None` if it should watch the
    /// sockets. It calls `emptied` whenever it has taken what there was.
    pub fn tend(&self, watch: &mut Watch, readable: bool, emptied: impl Fn()) -> Option<u64> {
        self.release_due();
        if readable || watch.is_blind {
            self.take_in(emptied);
        }
        if self.thread_needed.swap(false, Relaxed) {
            watch.stay_until = now() + STAY;
        }
        let polls = self.polls.load(Relaxed);
        let watching =
            std::mem::replace(&mut watch.polls, polls) == polls || now() < watch.stay_until;
        self.standing_back.store(!watching, Relaxed);
        if !watching {
            self.note_new_use();
        }
        // Being watched makes every packet slower, so a socket that is polled is not.
        watch.is_blind = false;
        for Listener { link, .. } in self.listeners.lock().iter() {
            match (link.is_watched.load(Relaxed), watching || !link.in_use.load(Relaxed)) {
                (true, false) => self.unwatch(link),
                (false, true) => watch.is_blind |= self.watch(link).is_err(),
                _ => {}
            }
        }
        watch.polled_ticks = if watching { 0 } else { watch.polled_ticks.saturating_add(1) };
        (!watching || watch.is_blind).then(|| pause_while_polled(watch.polled_ticks))
    }

    /// Empties the sockets, and stays for as long as a stream goes on.
    fn take_in(&self, emptied: impl Fn()) {
        let (mut intake, listeners) = (self.intake.lock(), self.listeners.lock().clone());
        let (started, mut until) = (now(), 0);
        loop {
            let worth_a_look = listeners
                .iter()
                .filter(|listener| until == 0 || listener.link.in_use.load(Relaxed));
            let longest = worth_a_look
                .filter_map(|listener| self.drain(listener, &mut intake, SHARE, false))
                .max();
            if longest.is_some() {
                emptied();
            }
            let now = now();
            if longest >= Some(LONG_BATCH) {
                until = now + EXPECT_MORE;
            }
            // The thread has other duties too.
            if now >= until.min(started + 10 * EXPECT_MORE) {
                return;
            }
        }
    }

    /// Points polling threads to every socket that has packets.
    fn note_new_use(&self) {
        let ready = ready_tokens(self.fd(), false);
        for Listener { link, .. } in self.listeners.lock().iter() {
            if ready.clone().any(|token| token == Arc::as_ptr(link) as u64) {
                self.note_use(link);
            }
        }
    }
}
