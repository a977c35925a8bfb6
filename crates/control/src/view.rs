//! What a fabric adds to /sys and /dev. The service writes it, laid out as those are, in a folder
//! of the fabric's; the preload and `softhca run --mount` show it in place.

/// That folder. Anyone who can reach it may read it, but only a guest gets past the fabric's own.
pub const FOLDER: &str = "view";
/// The devices' PCI domain. Device N is alone on its bus N.
pub const PCI_DOMAIN: &str = "5348";

/// What is ours, with all that is below it. An entry that ends in a colon is the start of a name.
const OWN: [&str; 8] = [
    "/dev/infiniband",
    "/sys/bus/pci/devices/5348:",
    "/sys/bus/pci/drivers/softhca",
    "/sys/class/infiniband",
    "/sys/class/infiniband_verbs",
    "/sys/class/misc/rdma_cm",
    "/sys/class/pci_bus/5348:",
    "/sys/devices/pci5348:",
];

/// Whether an absolute path, with no `.`, `..` or doubled slash, is in the view.
pub fn is_own(path: &[u8]) -> bool {
    OWN.iter().any(|own| {
        let rest = path.strip_prefix(own.as_bytes());
        rest.is_some_and(|rest| own.ends_with(':') || matches!(rest, [] | [b'/', ..]))
    })
}

/// The machine's folders that gain entries. Each comes after any that holds it.
pub fn shared_folders() -> impl Iterator<Item = &'static str> {
    let parent = |at: usize| OWN[at].rsplit_once('/').map_or("", |parts| parts.0);
    (0..OWN.len()).filter(move |&at| at == 0 || parent(at) != parent(at - 1)).map(parent)
}
