//! Memory windows.

use super::domain::Pd;
use softhca_abi::*;
use softhca_types::limits::MAX_MW;
use softhca_types::reason::in_range;
use softhca_types::{Key, Result, Share};
use std::sync::Arc;

pub struct Mw {
    /// The first of its keys.
    pub key: Key,
    pd: Arc<Pd>,
    _share: Share,
}

impl Mw {
    pub fn new(pd: Arc<Pd>, kind: ibv_mw_type) -> Result<Mw> {
        in_range("the type", kind, IBV_MW_TYPE_1..=IBV_MW_TYPE_2)?;
        let hca = &pd.context.hca;
        let share = hca.quotas.mws.take(MAX_MW)?;
        Ok(Mw { key: hca.keys().add_window(pd.id, kind == IBV_MW_TYPE_2)?, pd, _share: share })
    }

    pub fn close(&self) {
        let hca = &self.pd.context.hca;
        hca.keys().remove_window(self.key);
        hca.fabric.grace_period().wait();
    }
}
