//! The softhca provider for libibverbs, which is also the direct-verbs library: what it takes to
//! run `softhca_device` inside a C program.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `ffi` | the C boundary |
//! | `membership` | the process's one HCA |
//! | `memory` | the program's memory, and its adoption |
//! | `options` | what the variables ask of this process |
//! | `last_thread` | ending the process with its last thread |

mod ffi;
mod last_thread;
mod membership;
mod memory;
mod options;

#[global_allocator]
static ALLOCATOR: softhca_os::heap::Heap = softhca_os::heap::Heap;
