//! The service: one process per fabric that answers control commands and notices deaths. No data
//! passes through it, except under gVisor.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `server` | the lock, the socket and the event loop |
//! | `commands` | the command table |
//! | `nldev` | the answers to NETLINK_RDMA |
//! | `fabric` | all that the service knows, which is in the modules below |
//! | `cm`, `sysfs` | the connection manager's descriptors, and the tree |
//! | `usage` | what the processes have done on each device |
//! | `device`, `port`, `relay`, `interfaces` | the devices |
//! | `tags` | which commands have moved data |
//! | `processes`, `xrc`, `multicast`, `pipes` | the processes, and what they hold |

#![forbid(unsafe_code)]

mod cm;
mod commands;
mod device;
mod fabric;
mod interfaces;
mod multicast;
mod names;
mod nldev;
mod pipes;
mod port;
mod processes;
mod relay;
mod server;
mod sysfs;
mod tags;
mod usage;
mod xrc;

pub use server::Service;
