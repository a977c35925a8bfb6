# shellcheck shell=bash
# Sourced by scripts/aarch64 and scripts/gvisor, which run the C cases where Cargo's tests cannot go.

# list_cases PLATFORM PATTERN: prints FILE::CASE::MODE for each case that matches and needs only one
# host, unless PLATFORM.left-out has a pattern for it.
list_cases() {
	awk -F '[(), ]+' '
		FNR == 1 { usual = "once"; file = FILENAME; gsub(/^.*\/|\.c$/, "", file) }
		{ sub(/^[ \t]+/, ""); sub(/\).*/, "") }
		$1 == "MODES" { usual = $0; sub(/.*\(/, "", usual) }
		$1 == "TEST" || $1 == "TEST_EACH_API" {
			modes = NF > 2 ? substr($0, index($0, ",")) : usual
			sub(/each_mode/, "mapped copied packets udp", modes)
			sub(/each_efa_mode/, "efa_mapped efa_copied efa_packets efa_udp", modes)
			count = split(modes, each, /[, ]+/)
			for (at = 1; at <= count; at++)
				if (each[at] ~ /^(efa_)?(once|mapped|copied|packets|udp)$/)
					print file "::" $2 "::" each[at]
		}' tests/c/*.c | grep -vEf <(grep '^[^#]' "tests/elsewhere/$1.left-out") | grep -E -- "$2" ||
		die "no case matches $2"
}

# stage_cases FOLDER BUILT PLATFORM PATTERN CC...: fills FOLDER with the product from BUILT, the
# programs of the cases that match, their list, and `run`.
stage_cases() {
	local into=$1 built=$2 file program
	local cc=("${@:5}" -std=gnu11 -D_GNU_SOURCE -O1 -pthread -Wall -Werror -Wno-override-init -Iinclude -Itests/c)

	step "Compiling the cases"
	mkdir -p "$into/support"
	list_cases "$3" "$4" >"$into/list"
	cp "$built"/{softhca,libsofthca.so,libsofthca_preload.so} tests/elsewhere/run "$into"
	ln -sf libsofthca.so "$into/libsofthca.so.1"
	for file in tests/c/support/*.c; do
		"${cc[@]}" -c "$file" -o "$into/support/$(basename "$file" .c).o"
	done
	ar rcs "$into/support/all.a" "$into"/support/*.o
	cut -d: -f1 "$into/list" | uniq | while read -r program; do
		# shellcheck disable=SC2016 # For the loader to expand.
		"${cc[@]}" "tests/c/$program.c" "$into/support/all.a" -L "$into" -Wl,-rpath,'$ORIGIN' \
			-Wl,--as-needed -lsofthca -lrdmacm -lefa -libverbs -o "$into/$program"
	done
	rm -r "$into/support"
}

# judge LOG: fails unless `run` came to its end there, with no failure.
judge() {
	grep -qE '^[1-9][0-9]* passed, 0 failed' "$1" || die "not every case passed. The output is in ${1#"$PWD/"}"
}
