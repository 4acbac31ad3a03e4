# shellcheck shell=bash
# Paths and helpers that the lab's scripts share.

LAB_SCRIPTS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
REPO=$(cd "$LAB_SCRIPTS/../.." && pwd)
# The Debian root is slow to make and the same for every checkout, so it lives outside them.
CACHE=${RINGFENCE_LAB_CACHE:-/var/cache/ringfence-lab}
ROOT=$CACHE/root
# What the emulated host sees as /lab.
SHARE=$REPO/target/lab
export LAB_SCRIPTS REPO CACHE ROOT SHARE

say() { printf '\033[1m==> %s\033[0m\n' "$*" >&2; }

die() {
    printf 'lab: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo --preserve-env "$@"; fi
}

# Runs a command in the lab's Debian root as the calling user, with the repository at /src.
in_root() { as_root "$LAB_SCRIPTS/enter-root" "$(id -u):$(id -g)" "$@"; }

debian_mirror() {
    # shellcheck disable=SC2016 # apt expands the field
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | grep . ||
        die "apt knows no Debian mirror; check its sources and run apt-get update"
}

kernel_release() { basename "$ROOT"/lib/modules/*; }
