//! A fabric whose service runs in a thread. There is one at a time, so that a test can count the
//! process's descriptors and panics.

use rustix::fd::AsFd;
use softhca_control::client::Client;
use softhca_control::debug::Check;
use softhca_device::{Config, Diagnostics, Service};
use softhca_os::log::Log;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, io, panic, process};

pub const DEADLINE: Duration = Duration::from_secs(20);

/// A device catches the panics of its own thread.
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

pub struct Fabric {
    dir: PathBuf,
    /// For the back ends that are started from now on.
    pub wire: bool,
    pub check: Check,
    /// The service ends when the socket is closed.
    service: Option<(UnixStream, JoinHandle<()>)>,
    _watchdog: mpsc::Sender<()>,
    _turn: MutexGuard<'static, ()>,
}

impl Fabric {
    pub fn start() -> Fabric {
        static TURN: Mutex<()> = Mutex::new(());
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let usual = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                HAS_PANICKED.store(true, SeqCst);
                usual(info)
            }));
        });
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        HAS_PANICKED.store(false, SeqCst);
        let ((_watchdog, ended), test) = (mpsc::channel(), thread::current());
        thread::spawn(move || {
            if ended.recv_timeout(3 * DEADLINE) == Err(mpsc::RecvTimeoutError::Timeout) {
                Log::default().print(format_args!("{:?} hangs", test.name()));
                process::abort()
            }
        });
        let dir = std::env::temp_dir().join(format!("softhca-guest-{}", process::id()));
        softhca_control::fabric::make_private(&dir).unwrap();
        let ((stop, stopped), (listening, ready)) = (UnixStream::pair().unwrap(), mpsc::channel());
        let its_dir = dir.clone();
        let thread = thread::spawn(move || {
            let service = softhca_service::Service::bind(&its_dir).unwrap().unwrap();
            listening.send(()).unwrap();
            service.run_until(Some(stopped.as_fd())).unwrap();
        });
        ready.recv().unwrap();
        let service = Some((stop, thread));
        Fabric { dir, wire: false, check: Check::Off, service, _watchdog, _turn }
    }

    /// Starts a back end, and returns the front end's socket.
    pub fn serve(&self) -> (UnixStream, JoinHandle<io::Result<()>>) {
        // The service is there, so no command is run.
        let service = Service::new(Client::connect(&self.dir, Path::new("")).unwrap()).unwrap();
        let log = Log { file: Some(self.dir.join("back-ends.log").into()), ..Log::default() };
        let diagnostics = Arc::new(Diagnostics { log, check: self.check, ..Default::default() });
        let config = Config { wire: self.wire, diagnostics, ..Config::default() };
        let (front, back) = UnixStream::pair().unwrap();
        (front, thread::spawn(move || softhca_backend::serve(back, service, config)))
    }

    /// What the back ends have explained.
    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("back-ends.log")).unwrap_or_default()
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        let (stop, service) = self.service.take().unwrap();
        drop(stop);
        let _ = service.join();
        if thread::panicking() {
            self.log().lines().rev().take(10).for_each(|line| eprintln!("{line}"));
        }
        let _ = fs::remove_dir_all(&self.dir);
        assert!(thread::panicking() || !HAS_PANICKED.load(SeqCst), "another thread has panicked");
    }
}
