//! The public layouts and constants of libibverbs, for 64-bit Linux.
//!
//! `verbs.rs` is bindgen's output for rdma-core 65, made by `scripts/bindings`. It is committed so
//! that one build serves every release, whichever headers the build machine has. Public structs
//! only grow at the end; the provider handles those that have grown.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("softhca needs 64-bit Linux");

#[allow(nonstandard_style, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod verbs;

pub use verbs::*;

impl ibv_gid {
    pub fn bytes(&self) -> [u8; 16] {
        // SAFETY: both of the union's forms are 16 plain bytes.
        unsafe { self.raw }
    }
}
