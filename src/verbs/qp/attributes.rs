//! The attributes that `ibv_modify_qp` sets and `ibv_query_qp` reports.

use super::states::{self, State};
use crate::debug::reason::{because, demand, in_range};
use crate::queue::wqe::{Address, QpType};
use crate::shm::Qpn;
use crate::shm::slot::SlotRecord;
use crate::sys::{Errno, Result};
use crate::verbs::context::{Context, mtu_bytes};
use softhca_abi::*;
use softhca_control::limits::{MAX_RD_ATOMIC, PKEYS, PORT};
use softhca_control::plain;

const BITS_24: u32 = 0xff_ffff;

/// Declares the plain attributes: each one's name, type, mask bit and valid values.
macro_rules! attributes {
    ($($field:ident: $type:ty, $bit:ident, $valid:expr;)*) => {
        plain! {
            #[repr(packed)]
            struct Attributes { address: Address, $($field: $type),* }
        }

        impl Attributes {
            fn set_plain(&mut self, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
                $(if mask & $bit != 0 {
                    in_range(stringify!($field), attr.$field, $valid)?;
                    self.$field = attr.$field;
                })*
                Ok(())
            }

            pub fn describe(&self, state: State) -> ibv_qp_attr {
                let (state, ah_attr) = (state as u32, { self.address }.describe());
                ibv_qp_attr { qp_state: state, cur_qp_state: state, ah_attr, $($field: self.$field,)* ..Default::default() }
            }
        }
    };
}

attributes! {
    qp_access_flags: u32, IBV_QP_ACCESS_FLAGS, 0..=u32::MAX;
    qkey: u32, IBV_QP_QKEY, 0..=u32::MAX;
    path_mtu: u32, IBV_QP_PATH_MTU, IBV_MTU_256..=IBV_MTU_4096;
    dest_qp_num: u32, IBV_QP_DEST_QPN, 0..=BITS_24;
    rq_psn: u32, IBV_QP_RQ_PSN, 0..=u32::MAX;
    sq_psn: u32, IBV_QP_SQ_PSN, 0..=u32::MAX;
    pkey_index: u16, IBV_QP_PKEY_INDEX, 0..=PKEYS.len() as u16 - 1;
    port_num: u8, IBV_QP_PORT, PORT..=PORT;
    timeout: u8, IBV_QP_TIMEOUT, 0..=31;
    retry_cnt: u8, IBV_QP_RETRY_CNT, 0..=7;
    rnr_retry: u8, IBV_QP_RNR_RETRY, 0..=7;
    min_rnr_timer: u8, IBV_QP_MIN_RNR_TIMER, 0..=31;
    max_rd_atomic: u8, IBV_QP_MAX_QP_RD_ATOMIC, 0..=MAX_RD_ATOMIC as u8;
    max_dest_rd_atomic: u8, IBV_QP_MAX_DEST_RD_ATOMIC, 0..=MAX_RD_ATOMIC as u8;
    en_sqd_async_notify: u8, IBV_QP_EN_SQD_ASYNC_NOTIFY, 0..=u8::MAX;
}

impl Attributes {
    /// The state and attributes that a call to `ibv_modify_qp` leads to, if it is valid.
    pub fn modified(
        mut self,
        context: &Context,
        (kind, from): (QpType, State),
        attr: &ibv_qp_attr,
        mask: u32,
    ) -> Result<(State, Attributes)> {
        let to = if mask & IBV_QP_STATE == 0 {
            from
        } else {
            State::from_verbs(attr.qp_state).ok_or_else(|| {
                because!(Errno::INVAL, "qp_state {} does not exist", attr.qp_state)
            })?
        };
        demand!(mask & IBV_QP_RATE_LIMIT == 0, Errno::OPNOTSUPP, "there are no rate limits")?;
        let mask = states::check(kind, from, to, mask)?;
        demand!(
            mask & IBV_QP_CUR_STATE == 0 || attr.cur_qp_state == from as u32,
            Errno::INVAL,
            "cur_qp_state is wrong: the QP is in {from}"
        )?;
        let migrates = mask & IBV_QP_PATH_MIG_STATE != 0 && attr.path_mig_state != IBV_MIG_MIGRATED;
        demand!(
            mask & IBV_QP_ALT_PATH == 0 && !migrates,
            Errno::OPNOTSUPP,
            "there are no alternate paths"
        )?;
        if to == State::Reset {
            return Ok((to, zerocopy::FromZeros::new_zeroed()));
        }
        if from != to {
            self.en_sqd_async_notify = 0;
        }
        self.set_plain(attr, mask)?;
        // The kernel drops the excess bits too.
        (self.rq_psn, self.sq_psn) = (self.rq_psn & BITS_24, self.sq_psn & BITS_24);
        if mask & IBV_QP_AV != 0 {
            self.address = Address::resolve_unicast(context, &attr.ah_attr)?;
        }
        // A UD QP has no path, and takes the port's MTU.
        if (from, to) == (State::Init, State::Rtr) {
            let active = context.port(PORT)?.config.active_mtu;
            demand!(
                self.path_mtu <= active,
                Errno::INVAL,
                "path_mtu is {}, and the port's active MTU is {}",
                mtu_bytes(self.path_mtu),
                mtu_bytes(active)
            )?;
            if kind == QpType::Ud {
                self.path_mtu = active;
            }
        }
        Ok((to, self))
    }

    /// Fills in what senders need to know.
    pub fn publish(&self, record: SlotRecord) -> SlotRecord {
        SlotRecord {
            partner: Qpn(self.dest_qp_num),
            access: self.qp_access_flags,
            qkey: self.qkey,
            min_rnr_timer: self.min_rnr_timer,
            pkey_index: self.pkey_index as u8,
            max_dest_rd_atomic: self.max_dest_rd_atomic,
            path_mtu: self.path_mtu,
            ..record
        }
    }
}
