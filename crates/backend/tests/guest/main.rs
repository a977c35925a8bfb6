//! Drives the back end as a guest would, with a mock driver that knows the ABI only by its offsets.

#[macro_use]
mod abi;
mod driver;
mod fabric;
mod verbs;

mod commands;
mod failures;
mod fuzz;
mod regions;
mod work;
