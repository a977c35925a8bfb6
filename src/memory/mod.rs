//! Memory keys, and the ways to reach the memory that they name.

pub mod adopt;
pub mod advice;
pub mod backing;
pub mod copy;
pub mod explain;
pub mod fork;
mod give_back;
pub mod keys;
pub mod locking;
mod page_file;
pub mod pages;
pub mod reach;
pub mod space;
mod windows;

pub use windows::Binding;
