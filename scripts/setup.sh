# shellcheck shell=bash
# Sourced by the other scripts: moves to the top of the checkout, and installs what they need.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The scripts, the tests and the documents all speak of target/.
export CARGO_TARGET_DIR=$PWD/target
tools=$CARGO_TARGET_DIR/tools
# The Cargo profile that the scripts build and run.
export SOFTHCA_PROFILE=${SOFTHCA_PROFILE:-release}
PATH=$tools/bin:$PATH:${CARGO_HOME:-${HOME:-}/.cargo}/bin

step() {
	printf '\n== %s\n' "$*" >&2
}

die() {
	printf '%s: %s\n' "$0" "$*" >&2
	exit 1
}

have() {
	command -v "$1" >/dev/null
}

is_listening() {
	grep -qsE ":$(printf %04X "$1") [0-9A-F:]+ 0A " /proc/net/tcp /proc/net/tcp6
}

# Prints perftest's usual port, or the next that nobody listens on.
free_port() {
	local port=18515

	while is_listening $port; do
		port=$((port + 1))
	done
	echo $port
}

# Installs those of the named Debian packages that are missing.
need_packages() {
	local package missing=() as_root=()

	if ! have dpkg-query; then
		echo "Not Debian or Ubuntu. Assuming that you have the equivalents of: $*" >&2
		return
	fi
	for package; do
		dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null |
			grep -x installed >/dev/null || missing+=("$package")
	done
	((${#missing[@]})) || return 0

	if ((EUID != 0)); then
		have sudo || die "packages are missing. As root, run: apt-get install ${missing[*]}"
		as_root=(sudo)
	fi
	step "Installing ${missing[*]}"
	# One unreachable source is no reason to give up: the install says whether it mattered.
	"${as_root[@]}" apt-get update -qq >&2 || true
	"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes \
		--no-install-recommends -o DPkg::Lock::Timeout=120 "${missing[@]}" >&2
}

oldest_rust() {
	sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml
}

# Stops, saying how to get Rust, unless the release that Cargo.toml asks for is here.
need_rust() {
	local wanted found
	local rustup="Get it from https://rustup.rs:
    curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh"

	wanted=$(oldest_rust)
	if ! have cargo || ! found=$(rustc --version | cut -d' ' -f2); then
		die "softhca needs Rust $wanted or later, and none is installed. $rustup"
	fi
	if ! printf '%s\n' "$wanted" "$found" | sort --version-sort --check=quiet; then
		die "softhca needs Rust $wanted or later, and this is $found. Run 'rustup update stable'.
No rustup? $rustup"
	fi
}

# Installs what `cargo build` needs, and the named packages.
need_to_build() {
	local packages=(gcc libc6-dev libibverbs-dev)

	need_rust
	# Rust brings its own lld on x86-64 only.
	[[ $(uname -m) == x86_64 ]] || packages+=(lld)
	need_packages "${packages[@]}" "$@"
}

build_product() {
	step "Building"
	cargo build --profile "$SOFTHCA_PROFILE" --locked
}

# Says why a check cannot run here. In CI that is a failure.
skip() {
	[[ -z ${CI:-} ]] || die "cannot run: $*"
	echo "SKIPPED: $*" >&2
}

# need_cargo_tool NAME VERSION: builds it from crates.io, unless it is in target/tools.
need_cargo_tool() {
	[[ $("$1" --version 2>/dev/null) != "$1 $2" ]] || return 0
	step "Installing $1 $2 in target/tools"
	CARGO_TARGET_DIR=$tools/build CARGO_PROFILE_DEV_DEBUG=false cargo install --quiet --debug \
		--locked --force --root "$tools" --version "$2" "$1"
	hash -r
}

# need_conda PREFIX ARGS...: has micromamba install packages from conda-forge there, once.
need_conda() {
	[[ ! -e $1/complete ]] || return 0
	step "Installing ${1#"$PWD/"}"
	rm -rf "$1"
	micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
	touch "$1/complete"
}
