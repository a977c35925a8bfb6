//! What `rdma res` shows of the ids.

use crate::exchange::State;
use crate::ids::Stage;
use crate::manager::Manager;
use softhca_types::{QpType, Qpn};
use std::net::SocketAddr;

/// Linux's `rdma_cm_state`, without the states that take no time here.
#[derive(Clone, Copy, PartialEq)]
pub enum IdState {
    Idle = 0,
    AddressResolved = 2,
    RouteResolved = 4,
    Connect = 5,
    Disconnect = 6,
    AddressBound = 7,
    Listen = 8,
}

pub struct Summary {
    pub number: u32,
    pub channel: u64,
    pub state: IdState,
    pub space: u16,
    pub qp_type: QpType,
    pub qpn: Qpn,
    pub device: Option<usize>,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
}

impl Manager {
    pub fn summaries(&self) -> impl Iterator<Item = Summary> {
        self.ids.iter().map(|(handle, id)| Summary {
            number: handle as u32,
            channel: id.channel,
            state: match id.stage {
                Stage::Idle(_) => IdState::Idle,
                Stage::Bound(_) => IdState::AddressBound,
                Stage::Listening(_) => IdState::Listen,
                Stage::AddressResolved => IdState::AddressResolved,
                Stage::RouteResolved => IdState::RouteResolved,
                Stage::Connecting(name) => {
                    match self.exchange.state(self.exchange.current(name, handle)) {
                        None
                        | Some(State::DisconnectReceived | State::Timewait | State::Closed) => {
                            IdState::Disconnect
                        }
                        Some(_) => IdState::Connect,
                    }
                }
            },
            space: id.space,
            qp_type: id.qp_type,
            qpn: id.qpn,
            device: id.local.map(|local| local.device),
            source: id.source,
            destination: id.destination,
        })
    }
}
