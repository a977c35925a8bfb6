//! Requests and entries as raw bytes. Nothing comes from `softhca-virtio`, so that this checks it.

use softhca_abi::*;

/// `len` bytes, with numbers at the given offsets.
macro_rules! raw {
    ($len:expr; $($at:expr => $value:expr),* $(,)?) => {{
        let mut bytes = vec![0u8; $len];
        $($crate::abi::put(&mut bytes, $at, &$value.to_le_bytes());)*
        bytes
    }};
}

pub fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..][..value.len()].copy_from_slice(value);
}

pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..][..4].try_into().unwrap())
}

pub fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..][..8].try_into().unwrap())
}

pub const PAGE: u64 = 4096;

pub const QUERY_DEVICE: u8 = 0;
pub const QUERY_PORT: u8 = 1;
pub const CREATE_CQ: u8 = 2;
pub const DESTROY_CQ: u8 = 3;
pub const CREATE_PD: u8 = 4;
pub const DESTROY_PD: u8 = 5;
pub const GET_DMA_MR: u8 = 6;
pub const ALLOC_MR: u8 = 7;
pub const MAP_MR_SG: u8 = 8;
pub const REG_USER_MR: u8 = 9;
pub const DEREG_MR: u8 = 10;
pub const CREATE_QP: u8 = 11;
pub const MODIFY_QP: u8 = 12;
pub const QUERY_QP: u8 = 13;
pub const DESTROY_QP: u8 = 14;
pub const QUERY_PKEY: u8 = 15;
pub const ADD_GID: u8 = 16;
pub const DEL_GID: u8 = 17;
pub const REQ_NOTIFY_CQ: u8 = 18;
pub const QUERY_CONFIG: u8 = 64;
pub const QUERY_ERROR: u8 = 65;
pub const QUERY_GID: u8 = 66;
pub const CREATE_AH: u8 = 67;
pub const DESTROY_AH: u8 = 68;
pub const NEXT_EVENT: u8 = 69;

pub const GSI: u8 = 1;
pub const RC: u8 = 2;
pub const UC: u8 = 3;
pub const UD: u8 = 4;

pub const WRITE: u32 = 0;
pub const WRITE_IMM: u32 = 1;
pub const SEND: u32 = 2;
pub const SEND_IMM: u32 = 3;
pub const READ: u32 = 4;
pub const COMPARE_SWAP: u32 = 5;
pub const FETCH_ADD: u32 = 6;

pub const SIGNALLED: u8 = 2;
pub const SOLICITED: u8 = 4;
pub const INLINE: u8 = 8;

pub const SUCCESS: u8 = 0;
pub const LOC_QP_OP: u8 = 2;
pub const LOC_PROT: u8 = 3;
pub const WR_FLUSH: u8 = 4;
pub const REM_ACCESS: u8 = 8;
pub const RETRY_EXC: u8 = 10;

/// Local write, and remote write, read and atomics.
pub const ALL_RIGHTS: u32 = 15;
pub const QKEY: u32 = 0x1234_5678;

pub const CONTROL: usize = 0;

pub fn cq_queue(cqn: u32) -> usize {
    1 + cqn as usize
}

pub fn send_queue(qpn: u32) -> usize {
    1 + 64 + 2 * qpn as usize
}

pub fn receive_queue(qpn: u32) -> usize {
    send_queue(qpn) + 1
}

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn page_list(pages: &[u64]) -> Vec<u8> {
    pages.iter().flat_map(|page| page.to_le_bytes()).collect()
}

pub fn reg_user_mr(pdn: u32, start: u64, len: u64, pages: &[u64]) -> Vec<u8> {
    let request =
        raw![32; 0 => pdn, 4 => ALL_RIGHTS, 8 => start, 16 => len, 24 => pages.len() as u32];
    [request, page_list(pages)].concat()
}

pub fn map_mr_sg(mrn: u32, count: u32, start: u64, len: u64, list: u64) -> Vec<u8> {
    raw![32; 0 => mrn, 4 => count, 8 => start, 16 => len, 24 => list]
}

/// In PD 0, and with CQ 0 for both queues.
pub fn create_qp(kind: u8) -> Vec<u8> {
    raw![36; 4 => kind, 8 => 250u32, 12 => 4u32, 20 => 200u32, 24 => 3u32, 32 => 128u32]
}

/// The port's own, without a GRH.
pub fn address() -> Vec<u8> {
    raw![36; 26 => 1u8]
}

pub fn global_address(gid: &[u8], sgid_index: u8) -> Vec<u8> {
    let mut address = raw![36; 16 => 9u32, 20 => sgid_index, 21 => 64u8, 26 => 1u8, 27 => 1u8];
    put(&mut address, 0, gid);
    address
}

pub fn move_qp(qpn: u32, state: u32) -> Vec<u8> {
    raw![156; 0 => qpn, 4 => IBV_QP_STATE, 8 => state]
}

/// The requests that take a QP from RESET to RTS.
pub fn connect_qp(qpn: u32, kind: u8, peer: u32, timeout: u8, address: &[u8]) -> [Vec<u8>; 3] {
    let (port, path) =
        (IBV_QP_PKEY_INDEX | IBV_QP_PORT, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN);
    let (connected, path) = (port | IBV_QP_ACCESS_FLAGS, path | IBV_QP_RQ_PSN);
    let responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    let requester = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    let masks = match kind {
        RC => [connected, path | responder, IBV_QP_SQ_PSN | requester],
        UC => [connected, path, IBV_QP_SQ_PSN],
        _ => [port | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN],
    };
    std::array::from_fn(|step| {
        let mut request = raw![156;
            0 => qpn, 4 => masks[step] | IBV_QP_STATE, 8 => IBV_QPS_INIT + step as u32,
            16 => IBV_MTU_1024, 24 => QKEY, 28 => 77u32, 32 => 77u32, 36 => peer, 40 => ALL_RIGHTS,
            50 => 4u8, 51 => 5u8, 52 => 1u8, 53 => 1u8, 54 => timeout, 55 => 6u8, 56 => 7u8];
        put(&mut request, 84, address);
        request
    })
}

/// An address, a length and an lkey.
pub type Element = (u64, u32, u32);

fn with_elements(mut entry: Vec<u8>, list: &[Element]) -> Vec<u8> {
    entry.extend(list.iter().flat_map(|one| raw![16; 0 => one.0, 8 => one.1, 12 => one.2]));
    entry
}

pub fn receive(wr_id: u64, list: &[Element]) -> Vec<u8> {
    with_elements(raw![16; 4 => list.len() as u32, 8 => wr_id], list)
}

pub fn rdma(opcode: u32, wr_id: u64, list: &[Element], (addr, rkey): (u64, u32)) -> Vec<u8> {
    let rkey_at = if opcode >= COMPARE_SWAP { 56 } else { 40 };
    let entry = raw![80;
        0 => list.len() as u32, 4 => SIGNALLED, 8 => opcode, 16 => wr_id, 32 => addr, rkey_at => rkey];
    with_elements(entry, list)
}

pub fn send(wr_id: u64, list: &[Element]) -> Vec<u8> {
    rdma(SEND, wr_id, list, (0, 0))
}

pub fn inline_send(wr_id: u64, data: &[u8]) -> Vec<u8> {
    let entry = raw![80; 0 => data.len() as u16, 4 => SIGNALLED | INLINE, 8 => SEND, 16 => wr_id];
    [&entry, data].concat()
}

pub fn datagram(wr_id: u64, list: &[Element], peer: u32, ahn: u32) -> Vec<u8> {
    let mut entry = send(wr_id, list);
    put(&mut entry, 32, &words(&[peer, QKEY, ahn]));
    entry
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub wr_id: u64,
    pub status: u8,
    pub opcode: u8,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub flags: u32,
}

impl Completion {
    pub fn read(bytes: &[u8]) -> Completion {
        let [byte_len, imm_data, qp_num, src_qp, flags] =
            [16, 20, 24, 28, 32].map(|at| u32_at(bytes, at));
        let (wr_id, status, opcode) = (u64_at(bytes, 0), bytes[8], bytes[9]);
        Completion { wr_id, status, opcode, byte_len, imm_data, qp_num, src_qp, flags }
    }
}
