//! A client sends any commands to a service, which must answer each. The service runs on a thread
//! of this process, in a fabric of its own that has no network port.

#![no_main]

use softhca_control::client::Client;
use softhca_control::command::MAX_MESSAGE_LEN;
use softhca_control::{fabric, socket};
use softhca_service::Service;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{LazyLock, mpsc};

/// The folder, and a connection that keeps the service from exiting.
static FABRIC: LazyLock<(PathBuf, Client)> = LazyLock::new(|| {
    let dir = std::env::temp_dir().join(format!("softhca-fuzz-{}", std::process::id()));
    fabric::make_private(&dir).unwrap();
    let (theirs, (bound, is_bound)) = (dir.clone(), mpsc::channel());
    std::thread::spawn(move || {
        let service = Service::bind(&theirs).unwrap().unwrap();
        bound.send(()).unwrap();
        service.run().unwrap();
    });
    is_bound.recv().unwrap();
    let holder = Client::visit(&dir).unwrap().unwrap();
    (dir, holder)
});

libfuzzer_sys::fuzz_target!(|commands: Vec<(u8, &[u8])>| {
    let client = Client::visit(&FABRIC.0).unwrap().unwrap().into_socket();
    for (number, body) in commands {
        socket::send(client.as_fd(), number.into(), body, &[]).unwrap();
        socket::receive(client.as_fd(), &mut [0; MAX_MESSAGE_LEN]).unwrap();
    }
});
