//! Carries out the commands of the control queue.

use crate::guest::{Guest, GuestCq, GuestMr, GuestQp, is_of_cq, is_of_qp, missing};
use crate::memory::GuestMemory;
use crate::regions::{Layout, MAX_PAGES};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::errno_name;
use softhca_core::MAX_PIECES;
use softhca_device::{Ah, Context, Cq, CqAttributes, Mr, Pd, Qp};
use softhca_types::limits::{GID_TABLE_LEN, PKEYS, PORT};
use softhca_types::reason::{self, in_range, only_bits};
use softhca_types::{Gid, QpType, Result, because, demand, ip_of, require_unused};
use softhca_virtio::control::*;
use softhca_virtio::{GSI_QP, MAX_CQ, MAX_QP, ModifyQp, PAGE, QpAttributes};
use std::ptr::without_provenance_mut;
use std::sync::Arc;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromZeros, IntoBytes};

/// The longest chain that is read.
pub const MAX_REQUEST: usize = 1 + size_of::<RegUserMr>() + 8 * MAX_PAGES as usize;

// These bound what a guest can make the host allocate.
/// Of PDs, of regions and of address handles.
const MAX_OBJECTS: u32 = 65_536;
const MAX_CQE: u32 = 1 << 18;
const MAX_RUNS: usize = 4 * MAX_PIECES;

const REMOTE_RIGHTS: u32 =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
const CAPABILITIES: u32 = IBV_DEVICE_BAD_PKEY_CNTR
    | IBV_DEVICE_BAD_QKEY_CNTR
    | IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_PORT_ACTIVE_EVENT
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN;

pub fn config_space(context: &Context) -> Result<ConfigSpace> {
    let device = context.describe()?.orig_attr;
    Ok(ConfigSpace {
        phys_port_cnt: 1,
        sys_image_guid: device.sys_image_guid,
        vendor_id: device.vendor_id,
        vendor_part_id: device.vendor_part_id,
        hw_ver: device.hw_ver,
        max_mr_size: u64::from(MAX_PAGES - 1) * PAGE,
        page_size_cap: PAGE,
        max_qp: MAX_QP,
        max_qp_wr: device.max_qp_wr as u32,
        device_cap_flags: (device.device_cap_flags & CAPABILITIES).into(),
        max_send_sge: device.max_sge as u32,
        max_recv_sge: device.max_sge as u32,
        max_sge_rd: device.max_sge_rd as u32,
        max_cq: MAX_CQ,
        max_cqe: MAX_CQE,
        max_mr: MAX_OBJECTS,
        max_pd: MAX_OBJECTS,
        max_qp_rd_atom: device.max_qp_rd_atom as u32,
        max_res_rd_atom: device.max_qp_rd_atom as u32 * MAX_QP,
        max_qp_init_rd_atom: device.max_qp_init_rd_atom as u32,
        atomic_cap: device.atomic_cap,
        max_ah: MAX_OBJECTS,
        max_fast_reg_page_list_len: MAX_PAGES,
        max_pkeys: 1,
        local_ca_ack_delay: device.local_ca_ack_delay,
        extensions: EXTENSIONS,
        ..ConfigSpace::new_zeroed()
    })
}

struct Call<'a> {
    guest: &'a mut Guest,
    memory: &'a GuestMemory,
    /// What follows the request's struct.
    rest: &'a [u8],
}

trait Handle: Command {
    /// How much of the reply there must be room for.
    const NEEDED: usize = size_of::<Self::Reply>();

    fn handle(self, call: Call) -> Result<Self::Reply>;
}

fn run<C: Handle>(Call { guest, memory, rest }: Call, room: usize) -> Result<Vec<u8>> {
    let (request, rest) = C::read_from_prefix(rest).map_err(|_| {
        because!(Errno::INVAL, "the request has {} bytes of {}", rest.len(), size_of::<C>())
    })?;
    demand!(room >= C::NEEDED, Errno::INVAL, "the reply has {room} bytes of {}", C::NEEDED)?;
    Ok(request.handle(Call { guest, memory, rest })?.as_bytes().into())
}

macro_rules! dispatch {
    ($number:expr, $call:expr, $room:expr; $($command:ident)*) => {
        match $number {
            $($command::NUMBER => run::<$command>($call, $room),)*
            other => Err(because!(Errno::OPNOTSUPP, "there is no command {other}")),
        }
    };
}

/// Returns the status and the reply, for which there is `room`. NEXT_EVENT is not for here.
pub fn execute(guest: &mut Guest, memory: &GuestMemory, input: &[u8], room: usize) -> Vec<u8> {
    let (&number, rest) = input.split_first().unwrap_or((&u8::MAX, &[]));
    // An old reason must not be taken for this command's.
    reason::take(Errno::IO);
    let outcome = dispatch!(number, Call { guest, memory, rest }, room;
        QueryDevice QueryPort CreateCq DestroyCq CreatePd DestroyPd GetDmaMr AllocMr MapMrSg
        RegUserMr DeregMr CreateQp ModifyQp QueryQp DestroyQp QueryPkey AddGid DelGid ReqNotifyCq
        QueryConfig QueryError QueryGid CreateAh DestroyAh);
    outcome.map_or_else(|errno| refuse(guest, number, errno), |reply| [&[GOOD], &*reply].concat())
}

pub fn refuse(guest: &mut Guest, command: u8, errno: Errno) -> Vec<u8> {
    let (why, name) = (reason::take(errno).unwrap_or_else(|| errno.to_string()), errno_name(errno));
    guest.host.log().info(format_args!("the guest's command {command} failed with {name}: {why}"));
    let reason = std::array::from_fn(|at| why.as_bytes().get(at).copied().unwrap_or(0));
    guest.refusal = Refusal { errno: errno.raw_os_error() as u32, reason };
    vec![FAILED]
}

fn require_room(count: usize, noun: &str) -> Result<()> {
    demand!(count < MAX_OBJECTS as usize, Errno::NOMEM, "a guest has at most {MAX_OBJECTS} {noun}s")
}

impl Handle for QueryConfig {
    fn handle(self, call: Call) -> Result<ConfigSpace> {
        config_space(&call.guest.host.context)
    }
}

impl Handle for QueryDevice {
    fn handle(self, call: Call) -> Result<DeviceConfig> {
        let config = config_space(&call.guest.host.context)?;
        macro_rules! copy {
            ($($field:ident)*) => {
                DeviceConfig { $($field: config.$field,)* ..DeviceConfig::new_zeroed() }
            };
        }
        Ok(copy!(device_cap_flags max_mr_size page_size_cap hw_ver max_qp_wr max_send_sge
            max_recv_sge max_sge_rd max_cqe max_mr max_pd max_qp_rd_atom max_qp_init_rd_atom max_ah
            local_ca_ack_delay))
    }
}

impl Handle for QueryPort {
    fn handle(self, call: Call) -> Result<PortConfig> {
        let config = call.guest.host.context.port.query(PORT)?.config;
        // The host's connection manager has QP 1.
        let port_cap_flags = config.port_cap_flags & !IBV_PORT_CM_SUP;
        Ok(PortConfig { port_cap_flags, pkey_tbl_len: 1, ..config })
    }
}

impl Handle for QueryPkey {
    fn handle(self, _: Call) -> Result<u16> {
        Ok(PKEYS[0])
    }
}

impl Handle for QueryError {
    fn handle(self, call: Call) -> Result<Refusal> {
        Ok(call.guest.refusal)
    }
}

fn gid_index(index: u32, port: u32) -> Result<u8> {
    in_range("port", port, PORT.into()..=PORT.into())?;
    in_range("index", index, 0..=GID_TABLE_LEN as u32 - 1).map(|()| index as u8)
}

impl Handle for QueryGid {
    fn handle(self, call: Call) -> Result<Gid> {
        Ok(call.guest.gid(gid_index(self.index, PORT.into())?))
    }
}

impl Handle for AddGid {
    fn handle(self, Call { guest, .. }: Call) -> Result<()> {
        let index = gid_index(self.index.into(), self.port)?;
        demand!(
            guest.index_in_device(self.gid).is_some(),
            Errno::ADDRNOTAVAIL,
            "{} is not an address of the back end's device; see --netdev and --addr",
            ip_of(self.gid)
        )?;
        guest.gids[usize::from(index)] = Some(self.gid);
        Ok(())
    }
}

impl Handle for DelGid {
    fn handle(self, call: Call) -> Result<()> {
        call.guest.gids[usize::from(gid_index(self.index.into(), self.port)?)] = Some([0; 16]);
        Ok(())
    }
}

impl Handle for CreatePd {
    fn handle(self, Call { guest, .. }: Call) -> Result<u32> {
        require_room(guest.pds.len(), "PD")?;
        Ok(guest.pds.insert(Pd::new(guest.host.context.clone())?) as u32)
    }
}

impl Handle for DestroyPd {
    fn handle(self, Call { guest, .. }: Call) -> Result<()> {
        require_unused(Arc::strong_count(guest.pd(self.pdn)?) - 1, "object")?;
        guest.pds.remove(self.pdn as usize);
        Ok(())
    }
}

impl Handle for CreateAh {
    fn handle(self, Call { guest, .. }: Call) -> Result<u32> {
        let mut address = self.attributes.into();
        require_room(guest.ahs.len(), "address handle")
            .and_then(|()| guest.localise(&mut address))?;
        Ok(guest.ahs.insert(Ah::new(guest.pd(self.pdn)?.clone(), &address, None)?) as u32)
    }
}

impl Handle for DestroyAh {
    fn handle(self, call: Call) -> Result<()> {
        let ah = call.guest.ahs.try_remove(self.ahn as usize);
        ah.map(drop).ok_or_else(|| missing("address handle", self.ahn))
    }
}

impl Handle for CreateCq {
    fn handle(self, Call { guest, .. }: Call) -> Result<u32> {
        in_range("cqe", self.cqe, 1..=MAX_CQE)?;
        let handle = (0..MAX_CQ).find(|&free| guest.cqs.iter().all(|cq| cq.handle != free));
        let handle = handle.ok_or_else(|| because!(Errno::NOMEM, "all {MAX_CQ} CQs are taken"))?;
        let channel = Some(guest.host.completions.end.clone());
        let attributes = CqAttributes { depth: self.cqe, channel, ..Default::default() };
        let cq = Cq::new(guest.host.context.clone(), attributes)?;
        cq.queue.settings.async_events.name(without_provenance_mut::<()>(handle as usize));
        guest.cqs.push(GuestCq { handle, cq, armed: None, is_starved: false, most_buffers: 0 });
        Ok(handle)
    }
}

impl Handle for DestroyCq {
    fn handle(self, Call { guest, .. }: Call) -> Result<()> {
        guest.cq(self.cqn)?.cq.close()?;
        guest.cqs.retain(|cq| cq.handle != self.cqn);
        guest.collect_events();
        guest.events.retain(|event| !(is_of_cq(event) && event.handle == self.cqn));
        Ok(())
    }
}

impl Handle for ReqNotifyCq {
    fn handle(self, call: Call) -> Result<()> {
        in_range("flags", self.flags, 1..=2 * NOTIFY_ANY - 1)?;
        let armed = &mut call.guest.cq(self.cqn)?.armed;
        *armed = Some(self.flags == NOTIFY_SOLICITED && *armed != Some(false));
        Ok(())
    }
}

fn require_runs(runs: usize) -> Result<()> {
    demand!(runs <= MAX_RUNS, Errno::NOMEM, "a guest's regions lie in at most {MAX_RUNS} runs")
}

fn register(
    guest: &mut Guest,
    pdn: u32,
    access: u32,
    layout: Layout,
    max_pages: u32,
) -> Result<NewMr> {
    let (pd, iova, runs) = (guest.pd(pdn)?.clone(), layout.iova, layout.runs());
    only_bits("access", access, IBV_ACCESS_LOCAL_WRITE | REMOTE_RIGHTS, Errno::INVAL)?;
    require_room(guest.mrs.len(), "region").and_then(|()| require_runs(guest.runs + runs))?;
    let mr =
        guest.host.registrar.with(layout, |(addr, len)| Mr::new(pd, addr, len, iova, access))?;
    let lkey = mr.key().0;
    guest.runs += runs;
    guest.mrs.insert(lkey >> 8, GuestMr { mr, max_pages, runs });
    Ok(NewMr { mrn: lkey >> 8, lkey, rkey: if access & REMOTE_RIGHTS == 0 { 0 } else { lkey } })
}

impl Handle for GetDmaMr {
    fn handle(self, call: Call) -> Result<NewMr> {
        register(call.guest, self.pdn, self.access, Layout::of_all(call.memory)?, 0)
    }
}

impl Handle for AllocMr {
    fn handle(self, call: Call) -> Result<NewMr> {
        in_range("max_num_sg", self.max_num_sg, 1..=MAX_PAGES)?;
        register(call.guest, self.pdn, self.access, Layout::of_nothing(), self.max_num_sg)
    }
}

impl Handle for MapMrSg {
    fn handle(self, Call { guest, memory, .. }: Call) -> Result<u32> {
        let region = guest.mrs.get_mut(&self.mrn).ok_or_else(|| missing("region", self.mrn))?;
        demand!(region.max_pages > 0, Errno::INVAL, "the region is not from ALLOC_MR")?;
        in_range("npages", self.npages, 1..=region.max_pages)?;
        let mut list = vec![0; 8 * self.npages as usize];
        (memory.map().read_slice(&mut list, GuestAddress(self.pages)))
            .map_err(|_| because!(Errno::FAULT, "the page list lies outside the guest's memory"))?;
        let layout = Layout::of_pages(memory, self.start, self.length, &list)?;
        let (runs, others) = (layout.runs(), guest.runs - region.runs);
        require_runs(others + runs)?;
        let change = |range| region.mr.change(None, Some((range, self.start)), None);
        guest.host.registrar.with(layout, change)?;
        (region.runs, guest.runs) = (runs, others + runs);
        Ok(self.npages)
    }
}

impl Handle for RegUserMr {
    fn handle(self, Call { guest, memory, rest }: Call) -> Result<NewMr> {
        in_range("npages", self.npages, 0..=MAX_PAGES)?;
        let list = rest.get(..8 * self.npages as usize);
        let list = list.ok_or_else(|| because!(Errno::INVAL, "the page list is cut short"))?;
        let layout = Layout::of_pages(memory, self.virt_addr, self.length, list)?;
        register(guest, self.pdn, self.access, layout, 0)
    }
}

impl Handle for DeregMr {
    fn handle(self, Call { guest, .. }: Call) -> Result<()> {
        let region = guest.mrs.remove(&self.mrn).ok_or_else(|| missing("region", self.mrn))?;
        guest.runs -= region.runs;
        region.mr.check_idle();
        region.mr.close()
    }
}

impl Handle for CreateQp {
    const NEEDED: usize = size_of::<u32>();

    fn handle(self, Call { guest, .. }: Call) -> Result<NewQp> {
        let (kind, mut handles) = match u32::from(self.qp_type) {
            _ if self.qp_type == QP_GSI => (QpType::Ud, GSI_QP..GSI_QP + 1),
            IBV_QPT_RC => (QpType::Rc, GSI_QP + 1..MAX_QP),
            IBV_QPT_UC => (QpType::Uc, GSI_QP + 1..MAX_QP),
            IBV_QPT_UD => (QpType::Ud, GSI_QP + 1..MAX_QP),
            other => return Err(because!(Errno::OPNOTSUPP, "there are no QPs of type {other}")),
        };
        let handle = handles.find(|&free| guest.qps.iter().all(|qp| qp.handle != free));
        let handle = handle.ok_or_else(|| because!(Errno::NOMEM, "all the QPs are taken"))?;
        let qp = Qp::new(softhca_device::QpAttributes {
            kind,
            pd: guest.pd(self.pdn)?.clone(),
            send_cq: guest.cq(self.send_cqn)?.cq.clone(),
            receive_cq: Some(guest.cq(self.recv_cqn)?.cq.clone()),
            srq: None,
            cap: self.cap().into(),
            signal_all: self.sq_sig_all != 0,
            skips_own_multicast: false,
            builders: 0,
            writes_inline: false,
            ru: Default::default(),
        })?;
        qp.events.name(without_provenance_mut::<()>(handle as usize));
        let number = qp.name.0;
        guest.qps.push(GuestQp { handle, qp, sgid_index: 0, due: 0 });
        Ok(NewQp { qpn: handle, number })
    }
}

impl Handle for ModifyQp {
    fn handle(self, Call { guest, .. }: Call) -> Result<()> {
        let (mut attr, given) = (ibv_qp_attr::from(self), |bit| self.attr_mask & bit != 0);
        if given(IBV_QP_PKEY_INDEX) {
            in_range("pkey_index", self.pkey_index, 0..=0)?;
        }
        if given(IBV_QP_AV) {
            guest.localise(&mut attr.ah_attr)?;
        }
        let GuestQp { qp, sgid_index, .. } = guest.qp(self.qpn)?;
        qp.modify(&attr, self.attr_mask)?;
        if given(IBV_QP_AV) {
            *sgid_index = self.ah_attr.sgid_index;
        }
        Ok(())
    }
}

impl Handle for QueryQp {
    fn handle(self, call: Call) -> Result<QpAttributes> {
        let GuestQp { qp, sgid_index, .. } = call.guest.qp(self.qpn)?;
        let mut attr = qp.describe();
        if attr.ah_attr.is_global != 0 {
            attr.ah_attr.grh.sgid_index = *sgid_index;
        }
        Ok(attr.into())
    }
}

impl Handle for DestroyQp {
    fn handle(self, Call { guest, .. }: Call) -> Result<()> {
        guest.qp(self.qpn)?.qp.close(true)?;
        guest.qps.retain(|qp| qp.handle != self.qpn);
        guest.collect_events();
        guest.events.retain(|event| !(is_of_qp(event) && event.handle == self.qpn));
        Ok(())
    }
}
