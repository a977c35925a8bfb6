//! The attributes of QPs and addresses, to and from libibverbs' own.

use softhca_abi::*;
use softhca_types::limits::LID;
use softhca_types::{Gid, plain};
use zerocopy::FromZeros;

const HAS_GRH: u8 = 1;

plain! {
    struct QpCap {
        max_send_wr: u32,
        max_send_sge: u32,
        max_recv_wr: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    struct AhAttributes {
        dgid: Gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        padding: u8,
        sl: u8,
        static_rate: u8,
        port_num: u8,
        flags: u8,
        dmac: [u8; 6],
        more_padding: u16,
    }

    struct ModifyQp {
        qpn: u32,
        attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        padding: u8,
        rate_limit: u32,
        cap: QpCap,
        ah_attr: AhAttributes,
        alt_ah_attr: AhAttributes,
    }

    /// The reply to QUERY_QP.
    struct QpAttributes {
        qp_state: u8,
        path_mtu: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        padding: [u8; 7],
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        rate_limit: u32,
        cap: QpCap,
        ah_attr: AhAttributes,
        /// These three are in the example's reserved bytes.
        pkey_index: u16,
        port_num: u8,
        en_sqd_async_notify: u8,
        reserved: [u8; 12],
    }
}

const _: () = assert!(size_of::<ModifyQp>() == 156 && size_of::<QpAttributes>() == 112);

/// Converts both ways between one of ours and libibverbs' struct, whose fields have the same names.
/// The fields in brackets differ in width.
macro_rules! alike {
    ($ours:ident, $theirs:ident: $($field:ident)* [$($number:ident)*]) => {
        impl From<$theirs> for $ours {
            fn from(from: $theirs) -> $ours {
                let mut to = $ours::new_zeroed();
                $(to.$field = from.$field.into();)*
                $(to.$number = from.$number as _;)*
                to
            }
        }

        impl From<$ours> for $theirs {
            #[allow(clippy::needless_update, reason = "only some have other fields")]
            fn from(from: $ours) -> $theirs {
                $theirs {
                    $($field: from.$field.into(),)*
                    $($number: from.$number.into(),)*
                    ..Default::default()
                }
            }
        }
    };
}

alike!(QpCap, ibv_qp_cap: max_send_wr max_send_sge max_recv_wr max_recv_sge max_inline_data []);
alike!(ModifyQp, ibv_qp_attr:
    qp_state cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num qp_access_flags
    pkey_index alt_pkey_index en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic
    min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num alt_timeout rate_limit cap
    ah_attr alt_ah_attr []);
alike!(QpAttributes, ibv_qp_attr:
    sq_draining max_rd_atomic max_dest_rd_atomic min_rnr_timer timeout retry_cnt rnr_retry qkey
    rq_psn sq_psn dest_qp_num qp_access_flags rate_limit cap ah_attr pkey_index port_num
    en_sqd_async_notify [qp_state path_mtu]);

impl From<ibv_ah_attr> for AhAttributes {
    fn from(ibv_ah_attr { grh, sl, static_rate, is_global, port_num, .. }: ibv_ah_attr) -> Self {
        let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = grh;
        AhAttributes {
            dgid: dgid.bytes(),
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
            sl,
            static_rate,
            port_num,
            flags: if is_global == 0 { 0 } else { HAS_GRH },
            ..AhAttributes::new_zeroed()
        }
    }
}

/// The ABI has no LIDs, so an address without a GRH leads to the device's own port.
impl From<AhAttributes> for ibv_ah_attr {
    fn from(from: AhAttributes) -> Self {
        let AhAttributes { flow_label, sgid_index, hop_limit, traffic_class, .. } = from;
        let (AhAttributes { sl, static_rate, port_num, .. }, is_global) =
            (from, from.flags & HAS_GRH);
        let dgid = ibv_gid { raw: from.dgid };
        let grh = ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class };
        let dlid = if is_global == 0 && port_num != 0 { LID } else { 0 };
        ibv_ah_attr { grh, dlid, sl, src_path_bits: 0, static_rate, is_global, port_num }
    }
}
