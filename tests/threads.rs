//! Many threads share objects. `scripts/soak` runs this for much longer.

#[macro_use]
mod harness;

c_cases! {
    threads;
    each_mode: eight_at_once;
}
