//! `struct verbs_context_ops`, for every layout.
//!
//! libibverbs keeps the struct sorted, so new slots appear in the middle. A slot that we leave
//! empty gets libibverbs' own answer, which is EOPNOTSUPP.

use super::object::destroy;
use super::{cq, device, domain, driver, memory, post, qp, srq};
use softhca_device::{Ah, Mw};
use softhca_types::Model;
use std::ptr::null;

const NOT_ON_EFA: &str = "advise_mr alloc_dm alloc_mw alloc_null_mr attach_mcast create_srq \
    create_srq_ex detach_mcast open_qp open_xrcd query_rt_values rereg_mr resize_cq";

/// Lists the slots in order, as `name`, `name @ release that added it`, and `= our function`.
macro_rules! slots {
    ($($name:ident $(@ $since:literal)? $(= $function:expr)?,)*) => {
        pub fn table(release: u32, model: Model) -> Vec<*const ()> {
            let slots = [$((stringify!($name), 0 $(+ $since)?, [$($function as *const (),)? null()][0]),)*];
            let lacks = |name| model.is_efa() && NOT_ON_EFA.split(' ').any(|lacking| lacking == name);
            let slots = slots.into_iter().filter(|slot| slot.1 <= release);
            let choose = |(name, _, usual)| match crate::options::virtio() {
                Some(_) => super::virtio::op(name, usual),
                None if lacks(name) => null(),
                None => usual,
            };
            slots.map(choose).collect()
        }
    };
}

slots! {
    advise_mr = memory::advise_mr,
    alloc_buf @ 64 = memory::alloc_buf,
    alloc_dm = memory::alloc_dm,
    alloc_dmah @ 59,
    alloc_mw = memory::alloc_mw,
    alloc_null_mr = memory::alloc_null_mr,
    alloc_parent_domain = domain::alloc_parent_domain,
    alloc_pd = domain::alloc_pd,
    alloc_td = domain::alloc_td,
    async_event,
    attach_counters_point_flow,
    attach_mcast = qp::attach_mcast,
    bind_mw = post::bind_mw,
    close_xrcd = destroy::<domain::XrcdHandle>,
    cq_event,
    create_ah = domain::create_ah,
    create_comp_cntr @ 65,
    create_counters,
    create_cq = cq::create_cq,
    create_cq_ex = cq::create_cq_ex,
    create_flow,
    create_flow_action_esp,
    create_qp = qp::create_qp,
    create_qp_ex = qp::create_qp_ex,
    create_rwq_ind_table,
    create_srq = srq::create_srq,
    create_srq_ex = srq::create_srq_ex,
    create_wq,
    dealloc_dmah @ 59,
    dealloc_mw = destroy::<Mw>,
    dealloc_pd = destroy::<domain::PdHandle>,
    dealloc_td = destroy::<domain::TdHandle>,
    dereg_mr = destroy::<softhca_device::Mr>,
    destroy_ah = destroy::<Ah>,
    destroy_comp_cntr @ 65,
    destroy_counters,
    destroy_cq = destroy::<cq::CqHandle>,
    destroy_flow,
    destroy_flow_action,
    destroy_qp = destroy::<qp::QpHandle>,
    destroy_rwq_ind_table,
    destroy_srq = destroy::<srq::SrqHandle>,
    destroy_wq,
    detach_mcast = qp::detach_mcast,
    dm_export_dmabuf_fd @ 62,
    free_buf @ 64 = destroy::<memory::Buf>,
    free_context = driver::free_context,
    free_dm = destroy::<memory::DmHandle>,
    get_srq_num = srq::get_srq_num,
    import_dm,
    import_mr,
    import_pd,
    inc_comp_cntr @ 65,
    inc_err_comp_cntr @ 65,
    modify_cq,
    modify_flow_action_esp,
    modify_qp = qp::modify_qp,
    modify_qp_rate_limit,
    modify_srq = srq::modify_srq,
    modify_wq,
    open_qp = qp::open_qp,
    open_xrcd = domain::open_xrcd,
    poll_cq = cq::poll_cq,
    post_recv = post::post_recv,
    post_send = post::post_send,
    post_srq_ops,
    post_srq_recv = post::post_srq_recv,
    qp_attach_comp_cntr @ 65,
    query_comp_cntr_caps @ 65,
    query_device_ex = device::query_device_ex,
    query_ece,
    query_port = device::query_port,
    query_port_speed @ 62,
    query_qp = qp::query_qp,
    // libibverbs then answers 0, which is true: only the end of a message is ordered.
    query_qp_data_in_order,
    query_rt_values = device::query_rt_values,
    query_srq = srq::query_srq,
    read_comp_cntr @ 65,
    read_counters,
    read_err_comp_cntr @ 65,
    reg_dm_mr = memory::reg_dm_mr,
    reg_dmabuf_mr,
    reg_mr = memory::reg_mr,
    reg_mr_ex @ 59 = memory::reg_mr_ex,
    req_notify_cq = cq::req_notify_cq,
    rereg_mr = memory::rereg_mr,
    resize_cq = cq::resize_cq,
    set_comp_cntr @ 65,
    set_ece,
    set_err_comp_cntr @ 65,
    unimport_dm,
    unimport_mr,
    unimport_pd,
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_layout_has_its_number_of_slots() {
        assert_eq!(
            [36, 57, 59, 62, 64, 65].map(|release| super::table(release, Default::default()).len()),
            [76, 76, 79, 81, 83, 93]
        );
    }
}
