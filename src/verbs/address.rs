//! Address vectors, for address handles and connected QPs.

use super::audit::Once;
use super::context::Context;
use super::domain::Pd;
use super::table::Share;
use crate::debug::reason::{demand, in_range};
use crate::debug::tell;
use crate::queue::wqe::{Address, is_multicast};
use crate::sys::{Errno, Result};
use softhca_abi::*;
use softhca_control::command::Gid;
use softhca_control::debug::log::Level;
use softhca_control::limits::{LID, MAX_AH, PORT};
use std::net::Ipv6Addr;
use std::sync::Arc;

pub fn gid_bytes(gid: &ibv_gid) -> Gid {
    // SAFETY: both of the union's forms are 16 plain bytes.
    unsafe { gid.raw }
}

/// Whether traffic from `sgid` to `dgid` leaves by the network.
fn is_remote(context: &Context, sgid: Gid, dgid: Gid) -> Result<bool> {
    let [from, to] = [sgid, dgid].map(|gid| Ipv6Addr::from(gid).to_canonical());
    let (networked, same_family) = (context.node.is_networked, from.is_ipv4() == to.is_ipv4());
    if to.is_multicast() {
        if networked && !same_family {
            let why = format_args!("sgid {from} is of the other IP version");
            tell(Level::Info, format_args!("datagrams for {to} stay on this host, as {why}"));
        }
        return Ok(networked && same_family);
    }
    demand!(
        same_family && !to.is_unspecified(),
        Errno::INVAL,
        "dgid {to} cannot be reached from sgid {from}"
    )?;
    let is_ours =
        !networked && to.is_loopback() || context.gid_tables()?.as_flattened().contains(&dgid);
    demand!(
        is_ours || networked,
        Errno::NETUNREACH,
        "{to} is another host, which needs --netdev or --addr"
    )
    .map(|()| !is_ours)
}

impl Address {
    pub fn resolve(context: &Context, attr: &ibv_ah_attr) -> Result<Address> {
        in_range("the address's port_num", attr.port_num, PORT..=PORT)?;
        let route = &attr.grh;
        let (sgid, dgid, is_remote) = if attr.is_global == 0 {
            // RoCE has no such addresses, but many programs use them unless told otherwise.
            demand!(
                attr.dlid == LID,
                Errno::INVAL,
                "the address has no GRH, and dlid {} is not the port's LID",
                attr.dlid
            )?;

            let own = context.gid(0)?;
            (own, own, false)
        } else {
            let (sgid, dgid) = (context.gid(route.sgid_index)?, gid_bytes(&route.dgid));
            (sgid, dgid, is_remote(context, sgid, dgid)?)
        };
        Ok(Address {
            dgid,
            sgid,
            flow_label: route.flow_label,
            dlid: attr.dlid,
            sgid_index: route.sgid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            is_global: (attr.is_global != 0).into(),
            sl: attr.sl,
            static_rate: attr.static_rate,
            src_path_bits: attr.src_path_bits,
            port_num: attr.port_num,
            is_remote: is_remote.into(),
            padding: 0,
        })
    }

    pub fn resolve_unicast(context: &Context, attr: &ibv_ah_attr) -> Result<Address> {
        Address::resolve(context, attr).and_then(|found| {
            demand!(
                !is_multicast(&found.dgid),
                Errno::INVAL,
                "a connection cannot have a multicast address"
            )
            .map(|()| found)
        })
    }

    /// For `--check`. `once` belongs to the object that has the address.
    pub fn check_grh(&self, once: &Once) {
        if self.is_global == 0 {
            once.report(
                "an address has no GRH, which RoCE hardware refuses; set is_global and grh.dgid",
            );
        }
    }

    pub fn describe(&self) -> ibv_ah_attr {
        let Address {
            flow_label, dlid, sgid_index, hop_limit, traffic_class, is_global, sl, ..
        } = *self;
        let Address { static_rate, src_path_bits, port_num, .. } = *self;
        let dgid = ibv_gid { raw: if is_global == 0 { [0; 16] } else { self.dgid } };
        let grh = ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class };
        ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
    }
}

pub struct Ah {
    pub address: Address,
    _pd: Arc<Pd>,
    _share: Share,
}

impl Ah {
    pub fn new(pd: Arc<Pd>, attr: &ibv_ah_attr) -> Result<Ah> {
        let share = pd.context.node.quotas.ahs.take(MAX_AH)?;
        let address = Address::resolve(&pd.context, attr)?;
        address.check_grh(&Once::default());
        Ok(Ah { address, _pd: pd, _share: share })
    }
}
