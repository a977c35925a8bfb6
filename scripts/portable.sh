# shellcheck shell=bash
# Sourced by scripts/wheel and scripts/release: builds for glibc 2.28, whatever the machine has.

old=$CARGO_TARGET_DIR/portable/glibc-2.28
sysroot=$old/$(uname -m)-conda-linux-gnu/sysroot
# shellcheck disable=SC2034 # For those scripts.
dist=$CARGO_TARGET_DIR/dist

need_old_glibc() {
	have micromamba || die "micromamba is missing: https://mamba.readthedocs.io"
	need_conda "$old" "sysroot_linux-$(uname -m | sed s/x86_64/64/)=2.28" rdma-core=63
}

# Runs a command whose Cargo links against that release.
for_old_glibc() {
	local flags

	flags=$(printf -- '-Clink-arg=%s\x1f' "--sysroot=$sysroot" {-B,-L}"$sysroot/usr/lib64" "-L$old/lib")
	CARGO_ENCODED_RUSTFLAGS=${flags%?} CARGO_PROFILE_RELEASE_DEBUG=false "$@"
}

# Has a copy of the command, and so its service and libraries, pass the doctor's checks on that release.
check_on_old_glibc() {
	local copy=$1-on-2.28 loader=("$sysroot"/lib64/ld-linux-*.so.?) runtime status=0

	patchelf --output "$copy" --set-interpreter "${loader[0]}" --force-rpath --set-rpath "$sysroot/lib64:$old/lib" "$1"
	chmod +x "$copy"
	"${loader[0]}" --list "$copy" | grep -F "libc.so.6 => $sysroot"
	runtime=$(mktemp -d)
	SOFTHCA_RUNTIME_DIR=$runtime timeout 120 "$copy" doctor || status=$?
	rm -rf "$copy" "$runtime"
	return $status
}
