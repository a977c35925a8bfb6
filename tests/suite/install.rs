//! Each way to install, by the commands in docs/install.md, from a fresh clone of a git URL. What
//! is installed must work after the clone and the build are gone.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use crate::harness::{Output, Sandbox, run_pair, skip, source_dir};

const BUILD_TIME: Duration = Duration::from_secs(900);

/// A sandbox with no softhca in it, but with a repository of the sources as they are now.
struct Site {
    sandbox: Sandbox,
    /// Of the repository. No other run uses it.
    name: String,
}

impl Site {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        let name = sandbox.dir().file_name().unwrap().to_str().unwrap().to_owned();
        let site = Self { sandbox, name };
        site.shell(
            r#"rm bin/*
            git init --quiet --bare "$REPOSITORY"
            git="git --git-dir=$REPOSITORY -c user.name=test -c user.email=test@localhost"
            $git --work-tree="$SOURCE" add --all
            $git --work-tree="$SOURCE" commit --quiet --no-verify --no-gpg-sign --message=test"#,
        );
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.sandbox.dir().join(name)
    }

    /// Runs commands in the sandbox as the developer, whose environment leads to the tools.
    #[track_caller]
    fn shell(&self, script: &str) -> Output {
        let inherited = env::vars().filter(|(name, _)| {
            name != "LD_LIBRARY_PATH" && !name.starts_with("GIT_") && !name.starts_with("SOFTHCA_")
        });
        let command = self.sandbox.command("sh").keep_user().timeout(BUILD_TIME);
        inherited
            .fold(command, |command, (name, value)| command.env(&name, value))
            .env("SOURCE", source_dir())
            .env("REPOSITORY", self.path(&self.name))
            // Speed is not judged here, and optimising is most of a build.
            .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
            .env("CARGO_PROFILE_RELEASE_LTO", "off")
            .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
            .env("CARGO_PROFILE_RELEASE_OVERFLOW_CHECKS", "true")
            .args(["-ec", &format!("umask 022\n{script}")])
            .succeeds()
    }

    #[track_caller]
    fn check_runs_perftest(&self, softhca: &Path) {
        let command = self.sandbox.command(softhca);
        let perftest = command.clone().args(["run", "--", "ib_write_bw", "-d", "softhca0", "-F"]);
        let perftest = perftest.args(["-n", "100"]);
        run_pair(perftest.clone(), perftest).1.stdout_has("BW average");
        command.arg("doctor").succeeds().stdout_has("to adopted pages");
    }
}

/// One test, because the tree and the package come from one build.
#[test]
fn cmake_installs_a_movable_tree_and_makes_a_package() {
    let site = Site::new();
    site.shell(
        r#"git clone --quiet "file://$REPOSITORY" clone && cd clone && cmake -S . -B build"#,
    );
    site.shell(
        r#"cd clone && cmake --build build && cmake --install build --prefix "$PWD/../first""#,
    );
    let debian = Path::new("/etc/debian_version").exists();
    if debian {
        site.shell("cd clone/build && cpack -G DEB && mv softhca_*.deb ../../softhca.deb");
    }
    site.shell(r#"mv clone/examples . && rm -rf clone "$REPOSITORY" && mv first moved"#);

    check_tree(&site, "moved", "moved/etc");
    check_examples_with_cmake(&site);
    if debian {
        check_package(&site);
    } else {
        skip("the package can be made only on Debian or Ubuntu");
    }
}

fn check_tree(site: &Site, prefix: &str, etc: &str) {
    let softhca = site.path(prefix).join("bin/softhca");
    site.check_runs_perftest(&softhca);

    let printed = site.shell(&format!(
        r#"export PKG_CONFIG_PATH="$(dirname "$(find "$PWD/{prefix}" -name softhca.pc)")"
        libdir=$(pkg-config --variable=libdir softhca)
        cc examples/semantics.c examples/endpoint.c -o semantics \
            $(pkg-config --cflags --libs softhca) -Wl,-rpath,"$libdir"
        test "$(pkg-config --modversion softhca)" = {version}
        test "$(cat {etc}/libibverbs.d/softhca.driver)" = "driver softhca"
        for abi in 34 57 59 64 65; do
            test "$libdir/libsofthca-rdmav$abi.so" -ef "$libdir/libsofthca.so.1"
        done
        for page in "$SOURCE"/man/*; do
            cmp "$page" "{prefix}/share/man/man${{page##*.}}/${{page##*/}}"
        done
        for file in bash-completion/completions/softhca zsh/site-functions/_softhca \
            zsh/vendor-completions/_softhca fish/vendor_completions.d/softhca.fish; do
            grep -q expect-traffic "{prefix}/share/$file"
        done
        printf %s "$libdir""#,
        version = env!("CARGO_PKG_VERSION"),
    ));
    let run = site.sandbox.command(softhca).args(["run", "--"]);
    run.clone().arg("./semantics").succeeds().stdout_has("largest packet: 4096 bytes");

    // libibverbs finds the provider by the name in the driver file, as it does under /usr.
    let by_name = run.env("LD_LIBRARY_PATH", printed.stdout).args(["env", "RDMAV_DRIVERS=softhca"]);
    by_name.arg("ibv_devices").succeeds().stdout_has("softhca0");
}

fn check_examples_with_cmake(site: &Site) {
    // All as the unprivileged user, because ctest writes in the build folder.
    let script = r#"cmake -S examples -B built -DCMAKE_PREFIX_PATH="$PWD/moved" \
            -DCMAKE_C_FLAGS="-O2 -Wall -Wextra -Werror"
        cmake --build built
        cd built && ctest --verbose"#;
    let output = site.sandbox.command("sh").args(["-ec", script]).timeout(BUILD_TIME).succeeds();
    output
        .stdout_has("200 round trips counted to 400")
        .stdout_has("ordered: RDMA_WAW SAS SAW WAS WAW\n")
        .stdout_has("1048576 bytes: ")
        .stdout_has("200 round trips of 6000 bytes, all checked")
        .stdout_has("wrote and read 100000 bytes, and job 8 was refused");
}

fn check_package(site: &Site) {
    let depends = site.shell("dpkg-deb --field softhca.deb Depends");
    depends.stdout_has("libibverbs1 (>= 36)").stdout_has("libc6 (>=");
    site.shell("apt-get install --simulate ./softhca.deb").stdout_has("softhca");

    let contents = site.shell("dpkg-deb --contents softhca.deb").stdout;
    let places =
        ["./usr/bin/", "./usr/include/", "./usr/lib/", "./usr/share/", "./etc/libibverbs.d/"];
    for line in contents.lines() {
        let path = line.split_whitespace().nth(5).unwrap();
        let in_place =
            places.iter().any(|place| path.starts_with(place) || place.starts_with(path));
        assert!(in_place && line.contains(" root/root "), "{line}");
    }

    site.shell("dpkg-deb --extract softhca.deb root");
    check_tree(site, "root/usr", "root/etc");
}

#[test]
fn cargo_installs_one_self_contained_command() {
    let site = Site::new();
    site.shell(&format!(
        r#"checkouts="${{CARGO_HOME:-$HOME/.cargo}}/git"
        trap 'rm -rf target "$REPOSITORY" "$checkouts"/*/{name}-*' EXIT
        cargo install --git "file://$REPOSITORY" softhca-cli --features bundled \
            --root installed --target-dir target
        mv installed/bin/softhca alone && rm -r installed"#,
        name = site.name,
    ));

    // The first commands race to unpack the libraries.
    let softhca = site.path("alone");
    let list = site.sandbox.command(&softhca).args(["run", "--", "ibv_devices"]);
    let racers: Vec<_> = (0..8).map(|_| list.clone().spawn()).collect();
    for racer in racers {
        racer.wait().success().stdout_has("softhca0");
    }
    site.check_runs_perftest(&softhca);

    // Cleaners of /tmp remove files one by one.
    let unpacked = site.shell("find run -type f -name '*softhca*'").stdout;
    assert_eq!(unpacked.lines().count(), 2, "{unpacked}");
    fs::remove_file(site.path(unpacked.lines().next().unwrap())).unwrap();
    list.succeeds().stdout_has("softhca0");
}
