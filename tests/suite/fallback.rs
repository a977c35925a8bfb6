//! Peers that may not copy to each other's memory fall back to packets by themselves.

use crate::harness::{Cmd, Sandbox, check_reports, run_apart, run_pair, skip};

const NEW_PID_NAMESPACE: [&str; 6] =
    ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc"];

#[derive(Clone, Copy, PartialEq)]
enum Limit {
    None,
    Seccomp,
    PidNamespace,
}

impl Limit {
    fn on<'a>(self, sandbox: &Sandbox, command: Cmd<'a>) -> Cmd<'a> {
        match self {
            Self::None => command,
            Self::Seccomp => command.launched_by([sandbox.compile("loading/deny_copies", &[])]),
            Self::PidNamespace => command.launched_by(NEW_PID_NAMESPACE),
        }
    }
}

fn check(flags: &[&str], limits: [Limit; 2]) {
    let sandbox = Sandbox::with_flags(flags);
    if limits.contains(&Limit::PidNamespace) {
        let trial = Limit::PidNamespace.on(&sandbox, sandbox.command("true")).output();
        if !trial.status.success() {
            return skip(&format!("cannot make a PID namespace: {}", trial.stderr));
        }
    }
    // A service that starts in a PID namespace would end with it.
    let holder = sandbox.run("ibv_asyncwatch").spawn();
    holder.wait_until("the service runs", |holder| !holder.stdout().is_empty());

    for (program, case) in [
        ("transfer", "rc_sizes_around_each_mtu"),
        ("transfer", "uc_sizes_around_each_mtu"),
        ("transfer", "streams_both_ways"),
        ("atomics", "return_the_old_value"),
        ("unreliable", "ud_sizes_up_to_the_mtu"),
        ("xrc", "every_operation_works"),
    ] {
        let [first, second] = limits.map(|limit| limit.on(&sandbox, sandbox.side(program, case)));
        run_apart(first, second);
    }
    // This one addresses its peer by LID.
    let pingpong = sandbox.run_line("ibv_rc_pingpong -c -e -n 40");
    let [server, client] = limits.map(|limit| limit.on(&sandbox, pingpong.clone()));
    check_reports(run_pair(server, client));
}

macro_rules! limits {
    ($($name:ident = $first:ident, $second:ident;)+) => {
        $(mod $name {
            use super::{Limit, check};

            #[test]
            fn with_adoption() {
                check(&["--adopt=always"], [Limit::$first, Limit::$second]);
            }

            #[test]
            fn without_adoption() {
                check(&["--adopt=never"], [Limit::$first, Limit::$second]);
            }
        })+
    };
}

limits! {
    seccomp_on_the_first = Seccomp, None;
    seccomp_on_the_second = None, Seccomp;
    seccomp_on_both = Seccomp, Seccomp;
    first_in_a_pid_namespace = PidNamespace, None;
    second_in_a_pid_namespace = None, PidNamespace;
    each_in_its_own_pid_namespace = PidNamespace, PidNamespace;
}

/// As with two containers that share a volume: the service cannot see its second client.
#[test]
fn service_in_a_pid_namespace_serves_another() {
    let sandbox = Sandbox::with_flags(&["--adopt=never"]);
    let pingpong = Limit::PidNamespace.on(&sandbox, sandbox.run_line("ibv_rc_pingpong -c -e"));
    check_reports(run_pair(pingpong.clone(), pingpong));
}
