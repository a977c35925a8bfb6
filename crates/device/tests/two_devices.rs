//! Two devices and their service in one process, with no libibverbs.

use rustix::fd::{AsRawFd, OwnedFd};
use softhca_abi::*;
use softhca_control::client::Client;
use softhca_control::command::{ALL_DEVICES, LimitMtu, QueryStatus};
use softhca_core::Backing;
use softhca_device::*;
use softhca_os::event_pipe::{self, EventPipe};
use softhca_os::wait_until;
use softhca_types::QpState::{Init, Reset, Rtr, Rts};
use softhca_types::{
    Access, Counter, Errno, Opcode, QpType, Result, Sge, WorkRequest, Wqe, move_attributes,
};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, process, thread};
use zerocopy::IntoBytes;

const DEADLINE: Duration = Duration::from_secs(20);
/// Many packets, and a short last one.
const LEN: usize = 100_001;

/// Memory that peers reach through the kernel. It panics once when its flag is set.
struct Copied(Arc<AtomicBool>);

// SAFETY: the tests register only atomics that are never freed.
unsafe impl Memory for Copied {
    fn check(&self, _: Range<usize>, _: Access) -> Result<()> {
        Ok(())
    }

    fn allocate(&self, _: usize) -> Result<Arc<Backing>> {
        Err(Errno::OPNOTSUPP)
    }

    fn while_awake(&self, work: &mut dyn FnMut()) {
        assert!(!self.0.swap(false, Relaxed), "the test has asked for this panic");
        work()
    }
}

/// The folder of a fabric whose service runs in a thread.
struct Fabric(PathBuf);

impl Fabric {
    fn start(name: &str) -> Fabric {
        thread::spawn(|| {
            thread::sleep(3 * DEADLINE);
            process::abort()
        });
        let dir = std::env::temp_dir().join(format!("softhca-{name}-{}", process::id()));
        softhca_control::fabric::make_private(&dir).unwrap();
        let (fabric, (listening, ready)) = (Fabric(dir.clone()), mpsc::channel());
        thread::spawn(move || {
            let service = softhca_service::Service::bind(&dir).unwrap().unwrap();
            listening.send(()).unwrap();
            service.run().unwrap();
        });
        ready.recv().unwrap();
        fabric
    }

    fn connected_pair(&self, wire: bool) -> [End; 2] {
        let [a, b] = [(); 2].map(|()| End::new(&self.0, wire));
        assert_ne!(a.qp.qpn().process(), b.qp.qpn().process());
        a.connect(&b);
        b.connect(&a);
        [a, b]
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// A device with one RC QP and one region.
struct End {
    hca: Arc<Hca>,
    panics: Arc<AtomicBool>,
    events: OwnedFd,
    cq: Arc<Cq>,
    qp: Arc<Qp>,
    buffer: &'static [AtomicU8],
    mr: Mr,
}

impl End {
    fn new(dir: &Path, wire: bool) -> End {
        let service = Service::new(Client::visit(dir).unwrap().unwrap()).unwrap();
        let (config, panics) = (Config { wire, ..Config::default() }, Arc::<AtomicBool>::default());
        let hca = Hca::join(service, config, |_, _| Ok(Copied(panics.clone()))).unwrap();
        let (events, _writer) = event_pipe::create().unwrap();
        rustix::io::ioctl_fionbio(&events, true).unwrap();
        let pipe = EventPipe::open(events.as_raw_fd()).unwrap();
        let context = Context::open(hca.clone(), 0, pipe).unwrap();
        let pd = Pd::new(context.clone()).unwrap();
        let cq = Cq::new(context, CqAttributes { depth: 4, ..Default::default() }).unwrap();
        let buffer = (0..LEN).map(|_| AtomicU8::new(0)).collect::<Vec<_>>().leak();
        let addr = buffer.as_ptr() as u64;
        let mr = Mr::new(pd.clone(), addr, LEN as u64, addr, IBV_ACCESS_LOCAL_WRITE).unwrap();
        let init = QpAttributes {
            kind: QpType::Rc,
            pd,
            send_cq: cq.clone(),
            receive_cq: Some(cq.clone()),
            srq: None,
            cap: ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            signal_all: true,
            skips_own_multicast: false,
            builders: 0,
            writes_inline: false,
            ru: Default::default(),
        };
        End { hca, panics, events, cq, qp: Qp::new(init).unwrap(), buffer, mr }
    }

    fn connect(&self, other: &End) {
        let mut attr = ibv_qp_attr {
            port_num: 1,
            path_mtu: IBV_MTU_1024,
            dest_qp_num: other.qp.qpn().0,
            ah_attr: ibv_ah_attr { dlid: 1, port_num: 1, ..Default::default() },
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        for (from, to) in [(Reset, Init), (Init, Rtr), (Rtr, Rts)] {
            let (required, _) = move_attributes(QpType::Rc, from, to).unwrap();
            attr.qp_state = to as u32;
            self.qp.modify(&attr, IBV_QP_STATE | required).unwrap();
        }
    }

    fn list(&self) -> [Sge; 1] {
        [Sge { addr: self.buffer.as_ptr() as u64, length: LEN as u32, lkey: self.mr.key() }]
    }

    fn send(&self, wr_id: u64) {
        let (list, mut wqe) = (self.list(), Wqe::new(Opcode::Send, wr_id, 0));
        let data = wqe.set_list(&list, 1).as_bytes();
        let request = WorkRequest { wqe: &wqe, data, address: None };
        self.qp.post_send(|producer| producer.stage(request)).unwrap();
    }

    /// The `wr_id` and the status of the next completion.
    fn completion(&self) -> (u64, ibv_wc_status) {
        let mut found = None;
        wait_until(DEADLINE, || {
            self.cq.poll(1, |_, cqe, _| found = Some((cqe.wr_id, cqe.status.into()))) > 0
        });
        found.expect("a completion")
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.qp.close(false).unwrap();
        self.hca.leave();
    }
}

fn exchange(name: &str, wire: bool) {
    let fabric = Fabric::start(name);
    let [a, b] = fabric.connected_pair(wire);
    for (from, to, period) in [(&a, &b, 251), (&b, &a, 241)] {
        let pattern: Vec<u8> = (1..=period).cycle().take(LEN).collect();
        from.buffer.iter().zip(&pattern).for_each(|(byte, &value)| byte.store(value, Relaxed));
        to.qp.post_receive(1, &to.list()).unwrap();
        from.send(2);
        assert_eq!(from.completion(), (2, IBV_WC_SUCCESS));
        assert_eq!(to.completion(), (1, IBV_WC_SUCCESS));
        assert!(to.buffer.iter().map(|byte| byte.load(Relaxed)).eq(pattern));
    }
    let counters = a.hca.service().call(&QueryStatus {}).unwrap().counters;
    assert_eq!(counters[Counter::PacketsReceived as usize] > 0, wire);
}

#[test]
fn they_send_to_each_other_locally() {
    exchange("local", false);
}

#[test]
fn they_send_to_each_other_in_packets() {
    exchange("wire", true);
}

fn panic_until_fatal(a: &End, b: &End) {
    a.panics.store(true, Relaxed);
    // A change to the port wakes every progress thread.
    b.hca.service().call(&LimitMtu { device: ALL_DEVICES, bytes: 4096 }).unwrap();

    // The kernel's `ib_uverbs_async_event_desc`, whose third word is the event.
    let mut event = [0u32; 4];
    assert!(wait_until(DEADLINE, || {
        rustix::io::read(&a.events, event.as_mut_bytes()).is_ok()
            && event[2] == IBV_EVENT_DEVICE_FATAL
    }));
}

#[test]
fn a_panic_on_the_progress_thread_fails_that_device_alone() {
    let fabric = Fabric::start("panic");
    let [a, b] = fabric.connected_pair(false);
    a.qp.post_receive(1, &a.list()).unwrap();
    // This waits for ever for a receive.
    a.send(2);
    panic_until_fatal(&a, &b);
    let mut flushed = [a.completion(), a.completion()];
    flushed.sort();
    assert_eq!(flushed, [(1, IBV_WC_WR_FLUSH_ERR), (2, IBV_WC_WR_FLUSH_ERR)]);
    assert!(a.hca.has_failed() && !b.hca.has_failed());
}

#[test]
fn a_failed_device_flushes_receives_once_a_slow_sender_has_left() {
    let fabric = Fabric::start("slow-sender");
    let [a, b] = fabric.connected_pair(false);
    a.qp.post_receive(1, &a.list()).unwrap();
    let peer = b.cq.context.port.fabric.peer(a.qp.qpn().process()).unwrap();
    let inside = peer.guard(0).unwrap();
    panic_until_fatal(&a, &b);
    // Unlike a poll of the CQ, this does none of the progress thread's work.
    let is_flushed = || a.cq.queue.poll(1, || None::<fn()>, |_, _, _| {}) > 0;
    assert!(!is_flushed());
    drop(inside);
    assert!(wait_until(DEADLINE, is_flushed));
}
