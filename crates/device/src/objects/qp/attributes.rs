//! The attributes that `ibv_modify_qp` sets, and what a change of state does to any kind of QP.

use crate::fabric::Port;
use crate::objects::context::Context;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_os::random;
use softhca_shm::stats::QpFacts;
use softhca_shm::{QpContext, QpRecord, ResponderState};
use softhca_types::limits::{MAX_RD_ATOMIC, PKEYS, PORT};
use softhca_types::reason::in_range;
use softhca_types::{
    Access, Address, Psn, QpPath, QpState, QpType, Qpn, Result, RetryPolicy, because, check_move,
    demand, is_multicast, mtu_bytes, plain,
};
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::FromZeros;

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

            pub fn describe(&self, state: QpState) -> ibv_qp_attr {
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
    dest_qp_num: u32, IBV_QP_DEST_QPN, 0..=Qpn::MULTICAST.0;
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
    pub fn path(&self, kind: QpType, qpn: Qpn, skips_own_multicast: bool) -> QpPath {
        let Attributes { address, qkey, timeout, retry_cnt, rnr_retry, max_rd_atomic, .. } = *self;
        let (dest_qp, retry) =
            (Qpn(self.dest_qp_num), RetryPolicy { timeout, retry_cnt, rnr_retry });
        let (pkey, mtu) =
            (PKEYS[usize::from(self.pkey_index) % PKEYS.len()], mtu_bytes(self.path_mtu).into());
        let (sq_psn, rq_psn) = (Psn::new(self.sq_psn), Psn::new(self.rq_psn));
        QpPath {
            kind,
            qpn,
            dest_qp,
            address,
            pkey,
            qkey,
            mtu,
            retry,
            max_rd_atomic,
            sq_psn,
            rq_psn,
            skips_own_multicast,
        }
    }

    /// What `softhca status` shows of every kind of QP.
    pub fn facts(&self, port: &Port, kind: QpType, state: QpState) -> QpFacts {
        let Attributes { address, dest_qp_num: peer, sq_psn, .. } = *self;
        let (peer_gid, is_remote, device) =
            (address.dgid, (address.is_remote != 0).into(), port.device as u8);
        QpFacts {
            peer_gid,
            peer,
            sq_psn,
            device,
            kind: kind as u8,
            state: state as u8,
            is_remote,
            ..QpFacts::new_zeroed()
        }
    }

    fn modify(
        &mut self,
        port: &Port,
        kind: QpType,
        (from, to): (QpState, QpState),
        attr: &ibv_qp_attr,
        mask: u32,
    ) -> Result<()> {
        demand!(mask & IBV_QP_RATE_LIMIT == 0, Errno::OPNOTSUPP, "there are no rate limits")?;
        let mask = check_move(kind, from, to, mask)?;
        let knows_state = mask & IBV_QP_CUR_STATE == 0 || attr.cur_qp_state == from as u32;
        demand!(knows_state, Errno::INVAL, "cur_qp_state is wrong: the QP is in {from}")?;
        let migrates = mask & IBV_QP_PATH_MIG_STATE != 0 && attr.path_mig_state != IBV_MIG_MIGRATED;
        demand!(
            mask & IBV_QP_ALT_PATH == 0 && !migrates,
            Errno::OPNOTSUPP,
            "there are no alternate paths"
        )?;
        match to {
            QpState::Reset => *self = Attributes::new_zeroed(),
            _ if from == QpState::Reset && kind.is_unconnected() => {
                // Only a region's rights count, unless an RU QP is given others.
                self.qp_access_flags = (Access::REMOTE_READ | Access::REMOTE_WRITE).0;
                (self.rnr_retry, self.max_dest_rd_atomic) = (RetryPolicy::FOR_EVER, 1);
                self.port_num = PORT;
            }
            _ if from != to => self.en_sqd_async_notify = 0,
            _ => {}
        }
        self.set_plain(attr, mask)?;
        in_range("pkey_index", self.pkey_index, 0..=port.fabric.model.limits().pkeys as u16 - 1)?;
        // `_ib_modify_qp` in Linux drops the excess bits too.
        (self.rq_psn, self.sq_psn) = (Psn::new(self.rq_psn).get(), Psn::new(self.sq_psn).get());
        if mask & IBV_QP_AV != 0 {
            self.address = port.resolve(&attr.ah_attr)?;
            let is_unicast = !is_multicast(&{ self.address }.dgid);
            demand!(is_unicast, Errno::INVAL, "a connection cannot have a multicast address")?;
        }
        if starts_listening(from, to) || mask & IBV_QP_PATH_MTU != 0 {
            let active = port.query(PORT)?.config.active_mtu;
            let [wanted, most] = [self.path_mtu, active].map(mtu_bytes);
            demand!(
                wanted <= most,
                Errno::INVAL,
                "path_mtu is {wanted}, and the port's active MTU is {most}"
            )?;
            // A QP with no path takes the port's MTU.
            self.path_mtu = if self.path_mtu == 0 { active } else { self.path_mtu };
        }
        Ok(())
    }
}

/// An RU QP goes straight to RTS.
fn starts_listening(from: QpState, to: QpState) -> bool {
    to == QpState::Rtr || (from, to) == (QpState::Reset, QpState::Rts)
}

/// A valid call of `ibv_modify_qp`, with the attributes and the record that it leads to.
pub(super) struct Transition {
    pub from: QpState,
    pub to: QpState,
    pub attributes: Attributes,
    pub record: QpRecord,
}

impl Transition {
    /// `lock` keeps others from modifying the QP, and says where that stands.
    pub fn begin<L>(
        context: &Context,
        kind: QpType,
        (attr, mask): (&ibv_qp_attr, u32),
        lock: impl FnOnce() -> Result<(L, QpState, Attributes, QpRecord)>,
    ) -> Result<(L, Transition)> {
        let asked = (mask & IBV_QP_STATE != 0).then_some(attr.qp_state);
        if asked == Some(IBV_QPS_ERR) {
            // Work whose packet is waiting in a socket has succeeded, and must not be flushed.
            context.hca.runtime.catch_up(Qpn(0));
        }
        let (locked, from, mut attributes, mut record) = lock()?;
        let to = asked.map_or(Some(from), |state| QpState::from_repr(state.try_into().ok()?));
        let to =
            to.ok_or_else(|| because!(Errno::INVAL, "qp_state {} does not exist", attr.qp_state))?;
        attributes.modify(&context.port, kind, (from, to), attr, mask)?;
        let QpPath { dest_qp, pkey, qkey, rq_psn, .. } = attributes.path(kind, Qpn(0), false);
        if starts_listening(from, to) {
            (record.generation, record.first_psn) = (random() as u32, rq_psn);
        }
        let Attributes { min_rnr_timer, max_dest_rd_atomic, qp_access_flags, path_mtu, .. } =
            attributes;
        let (access, path_mtu) = (Access(qp_access_flags), path_mtu as u8);
        let record = QpRecord {
            dest_qp,
            access,
            qkey,
            pkey,
            min_rnr_timer,
            max_dest_rd_atomic,
            path_mtu,
            ..record
        };
        Ok((locked, Transition { from, to, attributes, record }))
    }

    /// Lets senders in or keeps them out, once the record has been published.
    pub fn admit_senders(&self, kind: QpType, context: &QpContext) {
        match self.to {
            _ if starts_listening(self.from, self.to) => {
                context.sequence.store(self.record.first_psn.get(), SeqCst);
                context.set_state(if kind.has_many_peers() {
                    ResponderState::Open
                } else {
                    ResponderState::Listening
                });
            }
            QpState::Rts => _ = context.move_state(ResponderState::Listening, ResponderState::Open),
            QpState::Rtr | QpState::Sqd | QpState::Sqe => {}
            QpState::Reset | QpState::Init | QpState::Error => {
                context.set_state(ResponderState::Closed)
            }
        }
    }
}
