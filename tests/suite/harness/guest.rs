//! A Linux guest with Soft-RoCE under QEMU's emulation, as the second host of a two-host network.

use std::path::Path;
use std::time::Duration;

use super::network::MTU;
use super::{Cmd, INTERFACE, IPV4, IPV6, Output, Port, Process, Sandbox};
use super::{TIMEOUT, both_succeed, cache_dir, holds_within, skip, source_dir};

const HOST_MAC: &str = "02:00:00:00:00:01";
const LIFETIME: Duration = Duration::from_secs(900);

pub struct Guest<'a> {
    /// The first host. Its `run` gives a device on the interface that leads to the guest.
    pub host: &'a Sandbox,
    qemu: Process<'a>,
}

/// Boots a guest for `test`, or skips.
pub fn with_guest(test: impl FnOnce(&Guest)) {
    boot(false, test)
}

/// It also has a virtio RDMA device in the host's fabric, and the host's sandbox as /mnt.
pub fn with_virtio_guest(test: impl FnOnce(&Guest)) {
    boot(true, test)
}

fn boot(has_virtio: bool, test: impl FnOnce(&Guest)) {
    let files = cache_dir().with_file_name("soft-roce");
    if !files.join("initramfs").exists() {
        return skip("QEMU and its kernel are missing: run scripts/get-soft-roce");
    }
    let Some(host) = Sandbox::isolated(&["--netdev", INTERFACE]) else { return };
    host.stage(&source_dir().join("tests/soft_roce/in-guest"), "in-guest");
    host.configure(&format!("ip tuntap add {INTERFACE} mode tap"));
    host.configure(&format!("ip link set {INTERFACE} address {HOST_MAC}"));
    host.address_interface(0);

    let _back_end = has_virtio.then(|| host.back_end(&["--netdev", INTERFACE]));
    let guest = Guest { host: &host, qemu: qemu(&host, &files, has_virtio).spawn() };
    let ready = || guest.qemu.stdout().contains("rxe0 is ready");
    holds_within(TIMEOUT, || ready() || !guest.qemu.is_running());
    assert!(ready(), "the guest did not boot");
    host.wait_for_carrier();
    // The guest's kernel refuses to connect a QP to an IPv6 neighbour that it has yet to discover.
    guest
        .run_line(&format!("ip neighbour replace {} lladdr {HOST_MAC} dev eth0", IPV6[0]))
        .succeeds();
    if has_virtio {
        guest
            .run_line("mount -t 9p -o ro,trans=virtio,cache=loose,msize=262144 box /mnt")
            .succeeds();
    }
    test(&guest);
}

impl Guest<'_> {
    /// Soft-RoCE's GID indexes for its IPv4 and its IPv6 address.
    pub const GIDS: [u32; 2] = [1, 2];

    /// A command in the guest, which has this machine's programs. All its output goes to stdout.
    pub fn run(&self, program: &str) -> Cmd<'_> {
        self.host.command("in-guest").args([IPV4[1], program])
    }

    /// The same for a program and its arguments, separated by spaces.
    pub fn run_line(&self, line: &str) -> Cmd<'_> {
        let mut words = line.split_whitespace();
        self.run(words.next().unwrap()).args(words)
    }

    /// Like [`super::run_pair`], for a server in the guest.
    #[track_caller]
    pub fn serve(&self, server: Cmd, client: Cmd) -> (Output, Output) {
        let port = Port::reserve();
        let port_flag = ["-p".to_owned(), port.number.to_string()];
        let listening = format!("grep -q ':{:04X} 0*:0000 0A' /proc/net/tcp*", port.number);

        let server = server.args(&port_flag).spawn();
        self.run("sh").args(["-c", &format!("until {listening}; do sleep 0.05; done")]).succeeds();
        both_succeed(server, client.args(&port_flag).arg(IPV4[1]).spawn())
    }
}

fn qemu<'a>(host: &'a Sandbox, files: &Path, has_virtio: bool) -> Cmd<'a> {
    let settings = format!("IPV4={} IPV6={} MTU={MTU}", IPV4[1], IPV6[1]);
    // With no offloads, so that the guest gets the packets that a wire would carry.
    let tap = format!("tap,id=wire,ifname={INTERFACE},script=no,downscript=no,vnet_hdr=off");

    let script = |name| host.command(source_dir().join("tests/soft_roce").join(name));
    let share = ["-virtfs", "local,path=.,mount_tag=box,security_model=none,readonly=on"];

    (if has_virtio { script("with-virtio").arg("rdma.sock") } else { script("boot") })
        .arg(files)
        .args([&settings, "-netdev", &tap])
        .args(share.iter().filter(|_| has_virtio))
        .timeout(LIFETIME)
        // The checkout may be closed to other users.
        .keep_user()
}
