//! The program's memory: checks what is registered, and makes it shareable where that is safe.

mod adopt;
pub mod advice;
pub mod fork;
mod give_back;
pub mod locking;
mod page_file;
mod pages;

pub use pages::HostMemory;
