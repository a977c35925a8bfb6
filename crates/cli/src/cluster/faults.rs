//! The commands that break a cluster. Each returns when its change is in force.

use super::layout::Node;
use super::protocol::{Paths, Request, ask_switch};
use anyhow::Result;
use clap::Subcommand;
use softhca_control::debug::fault;

#[derive(Subcommand)]
pub enum Change {
    /// In a cluster, let nothing pass between two nodes, or between one and all others
    Cut { node: Node, other: Option<Node> },
    /// In a cluster, lose RoCE packets: everywhere, to and from one node, or between two
    Loss {
        /// Such as 0.05 or 5%
        #[arg(value_parser = |text: &str| fault::share(text.trim()))]
        share: f64,
        node: Option<Node>,
        other: Option<Node>,
    },
    /// In a cluster, end cuts and loss: everywhere, to and from one node, or between two
    Heal { node: Option<Node>, other: Option<Node> },
    /// In a cluster, end a node as if it had lost power
    Kill { node: Node },
}

fn paths(node: Option<Node>, other: Option<Node>) -> Paths {
    match (node, other) {
        (Some(node), Some(other)) => Paths::Between(node, other),
        (Some(node), None) => Paths::Of(node),
        (None, _) => Paths::All,
    }
}

pub fn apply(change: Change) -> Result<()> {
    let request = match change {
        Change::Cut { node, other } => Request::Cut(paths(Some(node), other)),
        Change::Loss { share, node, other } => Request::Lose(paths(node, other), share),
        Change::Heal { node, other } => Request::Heal(paths(node, other)),
        Change::Kill { node } => Request::Kill(node),
    };
    ask_switch(&request).map(drop)
}
