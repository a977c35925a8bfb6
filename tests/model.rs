//! Random sequences of verbs, checked against a model of the QP, CQ and key rules.

#[macro_use]
mod harness;

c_cases! {
    random_verbs;
    each_mode:
        device_follows_the_model;
}
