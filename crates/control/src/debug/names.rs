//! The names by which options and messages speak of verbs and errnos.

use rustix::io::Errno;

macro_rules! verbs {
    ($($name:ident)*) => {
        /// A call that reaches the provider. Its `_ex` and `_iova` forms count as the same.
        #[derive(Clone, Copy, PartialEq, Eq, Debug)]
        #[allow(non_camel_case_types)]
        pub enum Verb { $($name),* }

        pub(super) const VERBS: &[(&str, Verb)] = &[$((stringify!($name), Verb::$name)),*];
    };
}

verbs! {
    ibv_advise_mr ibv_alloc_buf ibv_alloc_dm ibv_alloc_mw ibv_alloc_null_mr ibv_alloc_parent_domain
    ibv_alloc_pd ibv_alloc_td ibv_attach_mcast ibv_bind_mw ibv_close_xrcd ibv_create_ah
    ibv_create_comp_channel ibv_create_cq ibv_create_qp ibv_create_srq ibv_dealloc_mw ibv_dealloc_pd
    ibv_dealloc_td ibv_dereg_mr ibv_destroy_ah ibv_destroy_cq ibv_destroy_qp ibv_destroy_srq
    ibv_detach_mcast ibv_free_buf ibv_free_dm ibv_get_srq_num ibv_memcpy_from_dm ibv_memcpy_to_dm
    ibv_modify_qp ibv_modify_srq ibv_open_device ibv_open_qp ibv_open_xrcd ibv_poll_cq ibv_post_recv
    ibv_post_send ibv_post_srq_recv ibv_query_device ibv_query_port ibv_query_qp ibv_query_rt_values
    ibv_query_srq ibv_reg_dm_mr ibv_reg_mr ibv_req_notify_cq ibv_rereg_mr ibv_resize_cq
    ibv_start_poll ibv_wr_complete
    softhcadv_alloc softhcadv_create_cq_ex softhcadv_dereg_notify softhcadv_free
    softhcadv_query_device softhcadv_query_qp_semantics softhcadv_reg_notify
    softhcadv_alloc_job softhcadv_attach_mr softhcadv_create_ah softhcadv_create_jkey
    softhcadv_create_qp softhcadv_dealloc_job softhcadv_destroy_jkey softhcadv_detach_mr
    softhcadv_export_job softhcadv_import_job softhcadv_insert_addr softhcadv_query_addr
    softhcadv_query_job softhcadv_query_mr_keys softhcadv_reg_mr softhcadv_remove_addr
    efadv_create_cq efadv_create_qp efadv_query_ah efadv_query_device efadv_query_mr
}

pub(super) const ERRNOS: &[(&str, Errno)] = &[
    ("EACCES", Errno::ACCESS),
    ("EAGAIN", Errno::AGAIN),
    ("EBADF", Errno::BADF),
    ("EBUSY", Errno::BUSY),
    ("EEXIST", Errno::EXIST),
    ("EFAULT", Errno::FAULT),
    ("EINVAL", Errno::INVAL),
    ("EIO", Errno::IO),
    ("EMFILE", Errno::MFILE),
    ("ENETUNREACH", Errno::NETUNREACH),
    ("ENODEV", Errno::NODEV),
    ("ENOMEM", Errno::NOMEM),
    ("ENOSPC", Errno::NOSPC),
    ("EOPNOTSUPP", Errno::OPNOTSUPP),
    ("EPERM", Errno::PERM),
    ("ETIMEDOUT", Errno::TIMEDOUT),
];

pub fn errno_name(errno: Errno) -> String {
    let known = ERRNOS.iter().find(|known| known.1 == errno);
    known.map_or_else(|| format!("errno {}", errno.raw_os_error()), |known| known.0.into())
}
