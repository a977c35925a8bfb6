//! Every integration test. They are one program, so that it is linked once and slow tests overlap.

#[macro_use]
mod harness;

mod adoption;
mod c_library;
mod capture;
mod cases;
mod checkers;
mod cluster;
mod cm_programs;
mod command;
mod completions;
mod connections;
mod debugging;
mod device_flags;
mod discovery;
mod doctor;
mod efa;
mod expect_traffic;
mod fallback;
mod gvisor;
mod install;
mod kill_storm;
mod loading;
mod modes;
mod packet_faults;
mod port_command;
mod programs;
mod pytest;
mod rdma_core_suite;
mod serve;
mod service;
mod soft_roce;
mod status;
mod survival;
mod two_hosts;
mod users;
mod vhost_user;
