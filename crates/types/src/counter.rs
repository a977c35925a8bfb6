//! What each process counts. `softhca status` shows these names.

#[derive(Clone, Copy, PartialEq, Debug, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Counter {
    PkeyViolations,
    QkeyViolations,
    PacketsSent,
    PacketsReceived,
    Retransmits,
    RnrNaks,
    Duplicates,
    OutOfSequence,
    BadIcrc,
    Malformed,
    Misaddressed,
    Dropped,
    Bytes,
    CnpsSent,
    CnpsReceived,
}

pub const COUNTER_NAMES: &[&str] = <Counter as strum::VariantNames>::VARIANTS;
