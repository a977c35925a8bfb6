//! What each type of QP offers, and what an RU QP may ask for.

use super::jobs::member;
use super::types::softhcadv_qp_order::*;
use super::types::softhcadv_qp_semantics_mask::*;
use super::types::softhcadv_qp_usage::*;
use super::types::{softhcadv_qp_order, softhcadv_qp_semantics, softhcadv_qp_semantics_mask};
use rustix::io::Errno;
use softhca_abi::IBV_MTU_256;
use softhca_device::{Context, RuAttributes};
use softhca_types::limits::PORT;
use softhca_types::reason::{in_range, only_bits};
use softhca_types::{QpType, Result, demand, mtu_bytes};

/// For a connection, what hardware promises and no more: without a fence, nothing waits for an earlier
/// READ's data.
fn order_of(kind: QpType) -> u32 {
    let placement = SOFTHCADV_QP_ORDER_RDMA_WAW as u32
        | SOFTHCADV_QP_ORDER_SAS as u32
        | SOFTHCADV_QP_ORDER_SAW as u32
        | SOFTHCADV_QP_ORDER_WAS as u32
        | SOFTHCADV_QP_ORDER_WAW as u32;
    let fetches = SOFTHCADV_QP_ORDER_ATOMIC_RAR as u32
        | SOFTHCADV_QP_ORDER_ATOMIC_RAW as u32
        | SOFTHCADV_QP_ORDER_ATOMIC_WAW as u32
        | SOFTHCADV_QP_ORDER_RDMA_RAR as u32
        | SOFTHCADV_QP_ORDER_RDMA_RAW as u32
        | SOFTHCADV_QP_ORDER_RAS as u32
        | SOFTHCADV_QP_ORDER_RAR as u32
        | SOFTHCADV_QP_ORDER_RAW as u32;
    let atomics = SOFTHCADV_QP_ORDER_RDMA_RAR as u32 - 1;
    match kind {
        _ if kind.has_jobs() => (2 * SOFTHCADV_QP_ORDER_WAW as u32 - 1) & !atomics,
        _ if kind.has_many_peers() => 0,
        _ if kind.is_reliable() => placement | fetches,
        _ => placement,
    }
}

pub fn offered(context: &Context, kind: QpType, port: u8) -> Result<softhcadv_qp_semantics> {
    let (msg_order, port) = (order_of(kind), context.port.query(port)?.config);
    let size =
        |order: softhcadv_qp_order| if msg_order & order as u32 != 0 { port.max_msg_sz } else { 0 };
    Ok(softhcadv_qp_semantics {
        comp_mask: 2 * SOFTHCADV_QP_SEMANTICS_MASK_USAGE as u32 - 1,
        msg_order,
        max_rdma_raw_size: size(SOFTHCADV_QP_ORDER_RDMA_RAW),
        max_rdma_war_size: size(SOFTHCADV_QP_ORDER_RDMA_WAR),
        max_rdma_waw_size: size(SOFTHCADV_QP_ORDER_RDMA_WAW),
        max_pdu: mtu_bytes(port.active_mtu),
        usage_flags: SOFTHCADV_QP_USAGE_IMM_DATA_RQ as u32,
        imm_data_size: if kind.has_jobs() { 64 } else { 32 },
        reserved: [0; 3],
    })
}

/// Gives an RU QP what it asks for, unless that is more than is offered.
pub fn grant(
    context: &Context,
    asked: &softhcadv_qp_semantics,
    qp: &mut RuAttributes,
) -> Result<()> {
    let most = offered(context, QpType::Ru, PORT)?;
    only_bits("the semantics' comp_mask", asked.comp_mask, most.comp_mask, Errno::INVAL)?;
    let given =
        |bit: softhcadv_qp_semantics_mask, value: u32| member(asked.comp_mask, bit as u64, value);
    let order = given(SOFTHCADV_QP_SEMANTICS_MASK_MSG_ORDER, asked.msg_order).unwrap_or(0);
    only_bits("msg_order", order, most.msg_order, Errno::INVAL)?;
    let sizes = [
        (
            given(SOFTHCADV_QP_SEMANTICS_MASK_RAW, asked.max_rdma_raw_size),
            SOFTHCADV_QP_ORDER_RDMA_RAW,
            SOFTHCADV_QP_ORDER_RAW,
        ),
        (
            given(SOFTHCADV_QP_SEMANTICS_MASK_WAR, asked.max_rdma_war_size),
            SOFTHCADV_QP_ORDER_RDMA_WAR,
            SOFTHCADV_QP_ORDER_WAR,
        ),
        (
            given(SOFTHCADV_QP_SEMANTICS_MASK_WAW, asked.max_rdma_waw_size),
            SOFTHCADV_QP_ORDER_RDMA_WAW,
            SOFTHCADV_QP_ORDER_WAW,
        ),
    ];
    for (size, of_rdma, of_any) in sizes {
        let least = u32::from(order & (of_rdma as u32 | of_any as u32) != 0);
        size.iter().try_for_each(|&size| {
            in_range("the size of an order", size, least..=most.max_rdma_waw_size)
        })?;
    }
    qp.is_ordered = order != 0;
    if let Some(pdu @ 1..) = given(SOFTHCADV_QP_SEMANTICS_MASK_PDU, asked.max_pdu) {
        in_range("max_pdu", pdu, mtu_bytes(IBV_MTU_256)..=most.max_pdu)?;
        qp.max_pdu = 1 << pdu.ilog2();
    }
    if let Some(bits) = given(SOFTHCADV_QP_SEMANTICS_MASK_IMM, asked.imm_data_size.into()) {
        demand!(
            matches!(bits, 0 | 32 | 64),
            Errno::INVAL,
            "imm_data_size is {bits}, not 32 or 64"
        )?;
        qp.has_narrow_immediates = bits < 64;
    }
    if let Some(usage) = given(SOFTHCADV_QP_SEMANTICS_MASK_USAGE, asked.usage_flags) {
        only_bits("usage_flags", usage, most.usage_flags, Errno::INVAL)?;
        qp.spares_receives = usage == 0;
    }
    Ok(())
}
