//! The cluster's first process. It makes the network and the nodes, then breaks them on request.

use super::layout::{self, Node, Shape};
use super::network::Network;
use super::protocol::{Channel, Fault, Outcome, Paths, Request, State, outcome};
use super::{files, namespaces, node};
use crate::signals::Signals;
use crate::{FAILED, RunOptions, status};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, WaitOptions, set_parent_process_death_signal, wait};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::Duration;

/// A caller that is stopped must not hold up the others for long.
const CALLER_TIMEOUT: Duration = Duration::from_secs(5);

struct Machine {
    /// `None` once it has been killed.
    init: Option<Pid>,
    fabric: PathBuf,
    /// What its devices had moved when they were last counted.
    bytes: u64,
}

impl Machine {
    fn count(&mut self) {
        let counted = self.init.and_then(|_| status::bytes_moved(&self.fabric).ok());
        self.bytes = counted.unwrap_or(self.bytes);
    }
}

struct Switch {
    shape: Shape,
    network: Network,
    machines: Vec<Machine>,
    /// With the lower node first.
    faults: BTreeMap<(Node, Node), Fault>,
}

impl Switch {
    fn build(
        shape: Shape,
        options: &RunOptions,
        signals: &Signals,
        console: &mut Option<Channel>,
    ) -> Result<Switch> {
        files::make_shared(shape)?;
        let mut network = Network::new(shape)?;
        let mut booting = Vec::new();
        for node in shape.nodes() {
            network.add(node)?;
            let (near_end, far_end) = Channel::pair()?;
            let Some(init) = namespaces::fork_init()? else {
                drop((network, booting, near_end));
                let console = console.take().filter(|_| node == Node::FIRST);
                node::main(node, options, signals, far_end, console);
            };
            namespaces::leave_childs_namespace()?;
            booting.push((node, init, near_end));
        }
        let boot = |(node, init, channel): (Node, Pid, Channel)| {
            let fabric: Outcome<_> =
                channel.receive().with_context(|| format!("{node} has died"))?;
            let fabric = fabric.map_err(|problem| anyhow!(problem))?;
            Ok(Machine { init: Some(init), fabric, bytes: 0 })
        };
        let machines = booting.into_iter().map(boot).collect::<Result<_>>()?;
        Ok(Switch { shape, network, machines, faults: BTreeMap::new() })
    }

    fn pairs(&self, paths: Paths) -> Result<Vec<(Node, Node)>> {
        let named = match paths {
            Paths::All => vec![],
            Paths::Of(node) => vec![node],
            Paths::Between(one, other) => {
                ensure!(one != other, "name two different nodes");
                vec![one, other]
            }
        };
        named.iter().try_for_each(|&node| self.shape.check(node))?;
        let nodes = self.shape.nodes();
        let all = nodes.clone().flat_map(|low| nodes.clone().map(move |high| (low, high)));
        Ok(all
            .filter(|(low, high)| {
                low < high && named.iter().all(|node| node == low || node == high)
            })
            .collect())
    }

    fn change(&mut self, paths: Paths, change: impl Fn(&mut Fault)) -> Result<()> {
        let (mut faults, mut touched) = (self.faults.clone(), BTreeSet::new());
        for pair in self.pairs(paths)? {
            change(faults.entry(pair).or_default());
            touched.extend([pair.0, pair.1]);
        }
        faults.retain(|_, fault| *fault != Fault::default());
        for node in touched {
            let with =
                |other: Node| Some((other, *faults.get(&(node.min(other), node.max(other)))?));
            self.network
                .set_faults(node, &self.shape.nodes().filter_map(with).collect::<Vec<_>>())?;
        }
        self.faults = faults;
        Ok(())
    }

    fn kill(&mut self, node: Node) -> Result<()> {
        self.shape.check(node)?;
        let machine = &mut self.machines[node.index()];
        machine.count();
        self.network.unplug(node)?;
        machine.init.take().into_iter().for_each(namespaces::end);
        Ok(())
    }

    fn answer(&mut self, request: Request) -> Result<State> {
        match request {
            Request::Describe => {}
            Request::Count => self.machines.iter_mut().for_each(Machine::count),
            Request::Cut(paths) => self.change(paths, |fault| fault.is_cut = true)?,
            Request::Lose(paths, share) => self.change(paths, |fault| fault.loss = share)?,
            Request::Heal(paths) => self.change(paths, |fault| *fault = Fault::default())?,
            Request::Kill(node) => self.kill(node)?,
        }
        let is_killed = |node: &Node| self.machines[node.index()].init.is_none();
        Ok(State {
            shape: self.shape,
            killed: self.shape.nodes().filter(is_killed).collect(),
            faults: self.faults.iter().map(|(pair, &fault)| (pair.0, pair.1, fault)).collect(),
            bytes: self.machines.iter().map(|machine| machine.bytes).sum(),
        })
    }

    fn serve_one(&mut self, listener: &UnixListener) -> Result<()> {
        let caller = Channel(listener.accept()?.0);
        caller.0.set_read_timeout(Some(CALLER_TIMEOUT))?;
        caller.0.set_write_timeout(Some(CALLER_TIMEOUT))?;
        caller.send(&outcome(self.answer(caller.receive()?)))
    }

    fn serve(&mut self, listener: &UnixListener, signals: &Signals) -> Result<()> {
        loop {
            if signals.next_or(listener)?.is_none() {
                // A failure concerns only that caller.
                let _ = self.serve_one(listener);
            }
            // A node that has been killed from outside.
            while let Ok(Some((pid, _))) = wait(WaitOptions::NOHANG) {
                self.machines.iter_mut().for_each(|one| _ = one.init.take_if(|init| *init == pid));
            }
        }
    }
}

/// Says on the console that the cluster is ready, or why not.
pub fn main(shape: Shape, options: &RunOptions, console: Channel) -> ! {
    let mut console = Some(console);
    let mut run = || {
        // If our parent has died already, the console fails below.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        namespaces::shorten_command_line();
        let signals = Signals::catch_all()?;
        let mut switch = Switch::build(shape, options, &signals, &mut console)?;
        let listener = UnixListener::bind(layout::switch_socket())?;
        console.take().into_iter().try_for_each(|console| console.send(&outcome(Ok(()))))?;
        switch.serve(&listener, &signals)
    };
    let problem = outcome(run());
    let _ = console.map(|console| console.send(&problem));
    std::process::exit(FAILED.into())
}
