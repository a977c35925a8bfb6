//! The rules of memory windows, from ibv_bind_mw(3) and `rxe_check_bind_mw` in Linux's rxe_mw.c.
//! After any change here the caller waits for a grace period.

use super::keys::{KeyRecord, Keys, State};
use softhca_abi::*;
use softhca_types::{Access, Binding, Key, Qpn, Result, because, demand};

const REFUSED: ibv_wc_status = IBV_WC_MW_BIND_ERR;

pub(super) struct Window {
    pd: u32,
    is_type_2: bool,
    /// Its latest key.
    key: Key,
    /// The index of the region that it was last bound to.
    region: Option<usize>,
}

impl Keys {
    pub fn add_window(&self, pd: u32, is_type_2: bool) -> Result<Key> {
        let key = self.reserve()?;
        self.state
            .lock()
            .windows
            .insert(self.salt.index(key), Window { pd, is_type_2, key, region: None });
        Ok(key)
    }

    pub fn remove_window(&self, key: Key) {
        let (mut state, index) = (self.state.lock(), self.salt.index(key));
        self.unbind(&mut state, index);
        let last_key = state.windows.remove(&index).map_or(key, |window| window.key);
        drop(state);
        self.release(last_key);
    }

    fn unbind(&self, state: &mut State, index: usize) {
        self.clear(index);
        let region = state.windows.get_mut(&index).and_then(|window| window.region.take());
        if let Some(windows) = region.and_then(|region| state.bound.get_mut(&region)) {
            windows.remove(&index);
        }
    }

    /// What a window would name, if its region allows the binding.
    fn window_record(&self, binding: &Binding, pd: u32) -> Result<KeyRecord, ibv_wc_status> {
        let region = self
            .find(binding.region_key)
            .ok_or_else(|| because!(REFUSED, "the region is missing or was deregistered"))?;
        demand!(region.pd == pd, REFUSED, "{region} belongs to another protection domain")?;
        let Binding { iova, len, access, .. } = *binding;
        let rights = access & (Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let writes =
            if rights.intersects(Access::WRITES) { Access::LOCAL_WRITE } else { Access(0) };
        let missing = (Access::MW_BIND | writes) - region.access;
        demand!(missing.is_empty(), REFUSED, "{region} lacks {missing}")?;
        let addr = region
            .address_of(iova, len)
            .ok_or_else(|| because!(REFUSED, "{}", region.overstep("the window", iova, len)))?;
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { iova };
        let access = rights | region.access & (Access::ON_DEMAND | Access::OF_JOB);
        Ok(KeyRecord { key: binding.new_key, access, iova, len, addr, ..region })
    }

    /// Carries out a bind request that QP `qp` of domain `pd` posted. A failure leaves the window
    /// as it was.
    pub fn bind(&self, binding: &Binding, pd: u32, qp: Qpn) -> Result<(), ibv_wc_status> {
        let (mut state, index) = (self.state.lock(), self.salt.index(binding.window));
        let window =
            state.windows.get(&index).filter(|_| self.salt.index(binding.new_key) == index);
        let &Window { pd: own_pd, is_type_2, .. } =
            window.ok_or_else(|| because!(REFUSED, "the window is gone"))?;
        demand!(own_pd == pd, REFUSED, "the window belongs to another protection domain")?;
        if is_type_2 {
            demand!(binding.len != 0, REFUSED, "a type 2 window cannot be empty")?;
            demand!(
                !self.is_published(index),
                REFUSED,
                "a type 2 window must be invalidated first"
            )?;
        } else {
            let is_zero_based = binding.access.contains(Access::ZERO_BASED);
            demand!(!is_zero_based, REFUSED, "a type 1 window cannot be zero-based")?;
        }
        let record = if binding.len == 0 { None } else { Some(self.window_record(binding, pd)?) };
        self.unbind(&mut state, index);
        let window = state.windows.get_mut(&index).ok_or(REFUSED)?;
        window.key = binding.new_key;
        if let Some(record) = record {
            let region = self.salt.index(binding.region_key);
            window.region = Some(region);
            state.bound.entry(region).or_default().insert(index);
            let access = record.access | if is_type_2 { Access::TYPE_2 } else { Access(0) };
            // SAFETY: it lies in a region, which cannot be withdrawn while it is bound.
            unsafe { self.publish(&KeyRecord { access, qp, ..record }) };
        }
        Ok(())
    }

    /// Carries out a local invalidate, which only a type 2 window allows, and only through the QP
    /// that bound it: rdma-core's mlx5 provider sets CHECK_QPN on each.
    pub fn invalidate(&self, key: Key, pd: u32, qp: Qpn) -> Result<(), ibv_wc_status> {
        let (mut state, index) = (self.state.lock(), self.salt.index(key));
        state
            .windows
            .get(&index)
            .filter(|window| window.is_type_2 && window.pd == pd && window.key == key)
            .ok_or_else(|| {
                because!(
                    REFUSED,
                    "{key} is not the key of a type 2 window in this protection domain"
                )
            })?;
        let binder =
            self.find(key).filter(|_| self.is_published(index)).map_or(qp, |bound| bound.qp);
        demand!(binder == qp, REFUSED, "the window was bound through {binder}")?;
        self.unbind(&mut state, index);
        Ok(())
    }
}
