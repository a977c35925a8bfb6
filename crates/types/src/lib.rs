//! The vocabulary of RDMA: numbers, work requests, completions, QP types and their errors.

#![forbid(unsafe_code)]

mod access;
mod address;
mod counter;
mod cqe;
pub mod efa;
mod envelope;
mod error;
mod ids;
pub mod limits;
mod model;
mod opcode;
mod path;
mod qp_state;
mod qp_type;
mod quota;
pub mod reason;
mod retry;
mod route;
mod scramble;
mod wqe;

pub use {access::*, address::*, counter::*, cqe::*, error::*, ids::*, qp_state::*, qp_type::*};
pub use {envelope::*, model::*};
pub use {opcode::*, path::*, quota::*, retry::*, route::*, scramble::*, wqe::*};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The version of the control protocol and of shared memory. Raise it when either changes.
pub const VERSION: u32 = 6;

/// A struct that may be copied to and from bytes.
pub trait Plain: FromBytes + IntoBytes + Immutable + Copy {}
impl<T: FromBytes + IntoBytes + Immutable + Copy> Plain for T {}

/// Declares `Plain` structs with a C layout and public fields.
#[macro_export]
macro_rules! plain {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        $(#[$meta])*
        pub struct $name { $($(#[$doc])* pub $field: $type),* }
    )*};
}

/// The settings of a property test that runs the same cases every time.
#[macro_export]
macro_rules! seeded {
    () => {
        proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        }
    };
}
