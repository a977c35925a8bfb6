//! The softhca provider for libibverbs, which is also the direct-verbs library.
//!
//! Modules depend only on those below them in this list:
//!
//! | Module | Job |
//! |---|---|
//! | `ffi` | the C boundary |
//! | `verbs` | objects and their rules |
//! | `roce` | the RoCEv2 engine |
//! | `local` | the same-host engine |
//! | `requester`, `responder` | the two sides of a QP, apart from any engine |
//! | `queue` | WQEs, completions and their rings |
//! | `memory` | keys, and the ways to reach a region |
//! | `shm` | typed views of shared memory |
//! | `debug` | the debugging options, and the reasons for failures |
//! | `sys` | system calls and locks |

mod debug;
mod ffi;
mod local;
mod memory;
#[cfg(test)]
mod models;
mod queue;
mod requester;
mod responder;
mod roce;
mod shm;
mod sys;
mod verbs;

#[cfg(test)]
mod testing {
    use proptest::test_runner::{Config, RngSeed};

    /// The same cases on every run.
    pub fn seeded() -> Config {
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
    }
}
