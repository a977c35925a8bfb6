//! Runs the two sides of a C case as separate commands, so that each can have its own host,
//! fabric or restrictions. `tests/c/support/peer.h` and `host.h` describe the other end.

use std::fs;

use super::{Cmd, Process, Sandbox, both_succeed, holds_within};

impl Sandbox {
    /// One side of `case` in `tests/c/PROGRAM.c`, for [`run_apart`].
    pub fn side(&self, program: &str, case: &str) -> Cmd<'_> {
        // At a fixed address, since the sides send each other pointers to functions.
        self.run(self.compile(program, &["-no-pie", "-lsofthca", "-lefa"])).arg(case)
    }
}

/// Both sides must succeed. `first` takes the part of the parent.
#[track_caller]
pub fn run_apart(first: Cmd, second: Cmd) {
    let meeting = first.sandbox.dir().join("meeting");
    let mut sides = [first.env("MEET_AS_FIRST", &meeting), second.env("MEET_AS_SECOND", &meeting)]
        .map(|side| Side { host: side.sandbox, process: side.spawn(), served: 0 });
    holds_within(sides[0].process.time_left(), || {
        sides.iter_mut().for_each(Side::serve);
        sides.iter().any(|side| !side.process.is_running())
    });
    let [first, second] = sides;
    both_succeed(first.process, second.process);
}

struct Side<'a> {
    host: &'a Sandbox,
    process: Process<'a>,
    /// How much of its output has been acted on.
    served: usize,
}

impl Side<'_> {
    /// Carries out the next call of `administer()`, if there is one.
    fn serve(&mut self) {
        if let Some((script, _)) = self.process.stdout()[self.served..].split_once('\n') {
            self.host.configure(script);
            self.served += script.len() + 1;
            fs::write(self.host.dir().join("administered"), "").unwrap();
        }
    }
}
