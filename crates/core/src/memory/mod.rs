//! Memory keys, and the ways to reach the memory that they name.

mod address_space;
mod backing;
mod explain;
mod iovec;
mod keys;
mod regions;
mod translation;
mod windows;

pub use {address_space::*, backing::*, iovec::*, keys::*, regions::*, translation::*};
