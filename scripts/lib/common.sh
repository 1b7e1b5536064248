# shellcheck shell=bash
# Shared by the scripts of the checkout: messages, privileges and Debian packages.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PATH=$PATH:/usr/sbin:/sbin
# shellcheck disable=SC2034 # The scripts that source this use them.
{
    cache=${XDG_CACHE_HOME:-$HOME/.cache}/rctun
    build_packages=(gcc libc6-dev pkg-config libclang-dev libibverbs-dev librdmacm-dev)
    # What the lab's network namespaces need. Guests bring their own.
    namespace_packages=(iproute2 iputils-ping iperf3 nftables ethtool procps)
    image_packages=(mmdebstrap debian-archive-keyring e2fsprogs kmod xz-utils)
    boot_modules=(virtio_pci virtio_blk virtio_console virtio_net ext4)
}

say() {
    printf '[%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || die "'$1' needs root: install sudo, or run this as root"
        sudo "$@"
    fi
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) && return
    printf '%s\n' "$output" >&2
    die "failed: $*"
}

# Installs those of the named packages that are missing. Never removes one to make room.
need_packages() {
    command -v apt-get >/dev/null || die "this needs Debian or Ubuntu, to install: $*"
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing with apt-get, as root: ${missing[*]}"
    quietly as_root apt-get update
    quietly as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-remove \
        --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}"
}

# What `cargo build` needs.
need_build_packages() {
    command -v cargo >/dev/null || die "cargo is not on PATH: install Rust first"
    need_packages "${build_packages[@]}"
}

# bootstrap SUITE DIRECTORY OPTION...: runs mmdebstrap, with this machine's settings for apt.
bootstrap() {
    quietly mmdebstrap --mode=root --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
        --aptopt="$(apt-config dump | grep -E '^Acquire::(Check-|https?::Proxy|Retries)' || echo //)" \
        --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{doc,locale,info}'/*' \
        "${@:3}" "$1" "$2" ${RCTUN_LAB_MIRROR:+"$RCTUN_LAB_MIRROR"}
}

# Prints the compressed kernel inside a vmlinuz. The boot protocol's header says where it is, and its
# last four bytes are its size.
kernel_payload() {
    local sectors offset length
    sectors=$(od -An -j $((0x1f1)) -N1 -tu1 "$1")
    read -r offset length < <(od -An -j $((0x248)) -N8 -tu4 "$1")
    dd if="$1" iflag=skip_bytes,count_bytes bs=1M status=none \
        skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4))
}

# Builds the guest image unless it is cached.
need_image() {
    "$checkout/scripts/lib/image" >/dev/null
}
