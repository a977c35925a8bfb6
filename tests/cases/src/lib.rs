//! The list of the C cases, which `build.rs` reads from their sources. It is a crate of its own so
//! that editing a case does not rebuild the product.

include!(concat!(env!("OUT_DIR"), "/cases.rs"));
