//! `softhca status --all`: each node of a cluster reports on itself, and the switch adds the faults.

use crate::cluster::exec;
use crate::cluster::layout::Node;
use crate::cluster::protocol::{Fault, Request, State, ask_switch};
use anyhow::Result;
use serde_json::{Value, json};

/// What `softhca status` prints on the node, unless that has been killed.
fn report_of(node: Node, flags: &[&str]) -> Result<Option<String>> {
    exec::ask(node, &[&["status"], flags].concat()).map(Some).or_else(|error| {
        if ask_switch(&Request::Describe)?.killed.contains(&node) { Ok(None) } else { Err(error) }
    })
}

fn faults_of(node: Node, state: &State) -> impl Iterator<Item = (Node, Fault)> {
    let own = state.faults.iter().filter(move |path| [path.0, path.1].contains(&node));
    own.map(move |&(low, high, fault)| (if low == node { high } else { low }, fault))
}

pub fn text() -> Result<String> {
    let state = ask_switch(&Request::Describe)?;
    let section = |node| {
        let Some(report) = report_of(node, &[])? else { return Ok(format!("== {node} killed\n")) };
        let faults = faults_of(node, &state).map(|(other, fault)| match fault {
            Fault { is_cut: true, .. } => format!("cut from {other}\n"),
            Fault { loss, .. } => format!("loss {loss} with {other}\n"),
        });
        Ok(format!("== {node}\n{}{report}", faults.collect::<String>()))
    };
    Ok(state.shape.nodes().map(section).collect::<Result<Vec<_>>>()?.join("\n"))
}

pub fn json() -> Result<String> {
    let state = ask_switch(&Request::Describe)?;
    let entry = |node: Node| {
        let status = report_of(node, &["--json"])?.map(|line| line.parse::<Value>()).transpose()?;
        let faults = faults_of(node, &state).map(|(other, fault)| {
            json!({ "node": other.to_string(), "cut": fault.is_cut, "loss": fault.loss })
        });
        let (name, faults) = (node.to_string(), faults.collect::<Vec<_>>());
        Ok(json!({ "name": name, "killed": status.is_none(), "faults": faults, "status": status }))
    };
    let nodes = state.shape.nodes().map(entry).collect::<Result<Vec<_>>>()?;
    Ok(format!("{}\n", json!({ "nodes": nodes })))
}
