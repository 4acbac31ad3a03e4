# shellcheck shell=bash
# Paths and helpers that the lab's scripts share.

LAB_SCRIPTS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
REPO=$(cd "$LAB_SCRIPTS/../.." && pwd)
# The Debian root is slow to make and the same for every checkout, so it lives outside them.
DEBIAN_CACHE=${RINGFENCE_LAB_CACHE:-/var/cache/ringfence-lab}
# With LAB_KERNEL, hosts and guests run from a twin of the root that has a kernel of our own.
CACHE=$DEBIAN_CACHE${LAB_KERNEL:+/$LAB_KERNEL}
OWN_KERNEL=$CACHE-kernel
ROOT=$CACHE/root
# What the emulated host sees as /lab.
SHARE=$REPO/target/lab
export LAB_SCRIPTS REPO DEBIAN_CACHE CACHE OWN_KERNEL ROOT SHARE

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

make_root_image() {
    say "Making the emulated host's disk"
    mke2fs -q -t ext4 -O ^has_journal -d "$ROOT" "$CACHE/root.img" 3G
}

kernel_release() { basename "$ROOT"/lib/modules/*; }
