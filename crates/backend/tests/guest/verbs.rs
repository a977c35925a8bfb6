//! What a well-behaved driver does with its queues.

use crate::abi::*;
use crate::driver::{DATA, DATA_LEN, Guest};
use crate::fabric::Fabric;
use rustix::io::Errno;

/// Long enough for a loaded machine.
pub const TIMEOUT: u8 = 18;

#[derive(Clone, Copy)]
pub struct Qp {
    pub qpn: u32,
    pub number: u32,
    pub kind: u8,
}

#[derive(Clone, Copy)]
pub struct Mr {
    pub mrn: u32,
    pub lkey: u32,
    pub rkey: u32,
}

pub fn pattern(len: usize, period: u8) -> Vec<u8> {
    let mut bytes = (1..=period).collect::<Vec<_>>().repeat(len / usize::from(period) + 1);
    bytes.truncate(len);
    bytes
}

/// Pages of both data slots, of which no two follow each other.
pub fn scattered(count: u64) -> Vec<u64> {
    (0..count).map(|at| DATA + (5 + at * 389) * PAGE % DATA_LEN).collect()
}

impl Guest {
    /// One that has PD 0, CQ 0 and a region of all its memory.
    pub fn ready(fabric: &Fabric) -> (Guest, Mr) {
        let mut guest = Guest::new(fabric);
        let all = guest.set_up();
        (guest, all)
    }

    pub fn set_up(&mut self) -> Mr {
        assert_eq!(self.call(CREATE_PD, &[], 4), [0; 4]);
        assert_eq!(self.call(CREATE_CQ, &words(&[2048]), 4), [0; 4]);
        self.give_buffers(0, 32);
        self.region(GET_DMA_MR, &words(&[0, ALL_RIGHTS]))
    }

    pub fn try_call(&mut self, command: u8, request: &[u8], room: usize) -> Option<Vec<u8>> {
        let head = self.chain(CONTROL, &[&[command], request], 1 + room);
        self.offer(CONTROL, head);
        let reply = self.wait_for(CONTROL);
        assert!(reply == [1] || reply[0] == 0, "{reply:?}");
        (reply[0] == 0).then(|| reply[1..].into())
    }

    #[track_caller]
    pub fn call(&mut self, command: u8, request: &[u8], room: usize) -> Vec<u8> {
        let Some(reply) = self.try_call(command, request, room) else {
            panic!("command {command} has failed: {:?}", self.last_refusal())
        };
        assert_eq!(reply.len(), room);
        reply
    }

    pub fn last_refusal(&mut self) -> (Errno, String) {
        let reply = self.try_call(QUERY_ERROR, &[], 256).unwrap();
        let reason = str::from_utf8(&reply[4..]).unwrap().trim_end_matches('\0');
        (Errno::from_raw_os_error(u32_at(&reply, 0) as i32), reason.into())
    }

    #[track_caller]
    pub fn refusal(&mut self, command: u8, request: &[u8]) -> Errno {
        assert_eq!(self.try_call(command, request, 256), None);
        self.last_refusal().0
    }

    #[track_caller]
    pub fn region(&mut self, command: u8, request: &[u8]) -> Mr {
        let reply = self.call(command, request, 12);
        Mr { mrn: u32_at(&reply, 0), lkey: u32_at(&reply, 4), rkey: u32_at(&reply, 8) }
    }

    pub fn qp(&mut self, kind: u8) -> Qp {
        let reply = self.call(CREATE_QP, &create_qp(kind), 8);
        Qp { qpn: u32_at(&reply, 0), number: u32_at(&reply, 4), kind }
    }

    pub fn connect(&mut self, qp: Qp, peer: Qp, timeout: u8) {
        for request in connect_qp(qp.qpn, qp.kind, peer.number, timeout, &address()) {
            self.call(MODIFY_QP, &request, 0);
        }
    }

    /// Two QPs of this guest.
    pub fn pair(&mut self, kind: u8) -> [Qp; 2] {
        let [a, b] = [self.qp(kind), self.qp(kind)];
        self.connect(a, b, TIMEOUT);
        self.connect(b, a, TIMEOUT);
        [a, b]
    }

    /// An RC QP of this guest, and one of the other.
    pub fn pair_with(&mut self, other: &mut Guest, timeout: u8) -> [Qp; 2] {
        let [a, b] = [self.qp(RC), other.qp(RC)];
        self.connect(a, b, timeout);
        other.connect(b, a, timeout);
        [a, b]
    }

    pub fn destroy(&mut self, qps: &[Qp]) {
        qps.iter().for_each(|qp| _ = self.call(DESTROY_QP, &words(&[qp.qpn]), 0));
    }

    pub fn state(&mut self, qp: Qp) -> u32 {
        self.call(QUERY_QP, &words(&[qp.qpn, 0]), 112)[0].into()
    }

    pub fn address_handle(&mut self, address: &[u8]) -> u32 {
        u32_at(&self.call(CREATE_AH, &[&[0; 4], address].concat(), 4), 0)
    }

    pub fn give_buffers(&mut self, cqn: u32, count: usize) {
        for _ in 0..count {
            let head = self.chain(cq_queue(cqn), &[], 48);
            self.offer(cq_queue(cqn), head);
        }
    }

    pub fn post_send(&mut self, qp: Qp, entry: &[u8]) {
        self.post(send_queue(qp.qpn), entry);
    }

    /// Returns when it has taken effect.
    pub fn post_receive(&mut self, qp: Qp, entry: &[u8]) {
        self.post(receive_queue(qp.qpn), entry);
        self.wait_for(receive_queue(qp.qpn));
    }

    /// The next of CQ 0.
    pub fn completion(&mut self) -> Completion {
        let bytes = self.wait_for(cq_queue(0));
        assert_eq!(bytes.len(), 48);
        self.give_buffers(0, 1);
        Completion::read(&bytes)
    }

    /// The next `N`, in the order of their `wr_id`s.
    pub fn completions<const N: usize>(&mut self) -> [Completion; N] {
        let mut found = [(); N].map(|()| self.completion());
        found.sort_by_key(|one| one.wr_id);
        found
    }

    /// Posts a request, and returns its status.
    pub fn run(&mut self, qp: Qp, entry: &[u8]) -> u8 {
        self.post_send(qp, entry);
        let completion = self.completion();
        assert_eq!((completion.wr_id, completion.qp_num), (u64_at(entry, 16), qp.qpn));
        completion.status
    }

    /// Starts from nothing, and sends a message.
    pub fn check_that_it_works(&mut self) {
        let (all, [a, b], data) = (self.set_up(), self.pair(RC), pattern(5000, 251));
        self.write(DATA, &[&data[..], &[0; 5000]].concat());
        self.post_receive(b, &receive(1, &[(DATA + 5000, 5000, all.lkey)]));
        self.post_send(a, &send(2, &[(DATA, 5000, all.lkey)]));
        assert_eq!(self.completions().map(|one| one.status), [SUCCESS; 2]);
        assert!(self.read(DATA + 5000, 5000) == data);
    }
}
