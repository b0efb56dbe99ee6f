# shellcheck shell=bash
# Functions that install what training and the tests need, for the scripts here and in .ci/ to source.
# Each does nothing if its thing is already there, and says what it installs.

TILEGRAD_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TILEGRAD_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/tilegrad
# Where the kernel lists its devices.
TILEGRAD_DEVICES=${TILEGRAD_DEVICES:-/dev}
# A mirror of the four files can be named here.
FASHION_MNIST_URL=${FASHION_MNIST_URL:-https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion}
# Of the unpacked contents, since copies differ in their compression.
FASHION_MNIST_SHA256="\
5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b t10k-images-idx3-ubyte.gz
0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34 t10k-labels-idx1-ubyte.gz
c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888 train-images-idx3-ubyte.gz
bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9 train-labels-idx1-ubyte.gz"

# Mesa 22 complains at every start without it.
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-${TMPDIR:-/tmp}}

note() { echo "setup: $*" >&2; }

have() { command -v "$1" >/dev/null; }

# install_packages PACKAGE...: installs the Debian packages that are missing. At a terminal it asks first.
install_packages() {
    have apt-get || return 1
    local package answer missing=() as_root=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        have sudo || { note "installing ${missing[*]} needs root, and there is no sudo"; return 1; }
        if [[ -t 0 ]]; then as_root=(sudo); else as_root=(sudo -n); fi
    fi
    if [[ -t 0 ]]; then
        read -r -p "setup: install ${missing[*]} with apt-get? [Y/n] " answer || return 1
        [[ $answer == '' || $answer == [Yy]* ]] || return 1
    fi
    note "installing ${missing[*]} with apt-get"
    # The expansion suits the bash of macOS, which takes an empty array for an unset one.
    local apt=(${as_root[@]+"${as_root[@]}"} env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    # One broken source fails the update, though the others may have the packages.
    "${apt[@]}" update >/dev/null || true
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null </dev/null
}

# use_conda_lavapipe: points Vulkan at conda-forge's lavapipe, which is newer than Debian's and needs no root.
# It hides every other driver, a real GPU's too.
use_conda_lavapipe() {
    local prefix=$TILEGRAD_CACHE/lavapipe
    local driver
    driver=$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json
    if [[ ! -f $prefix/installed ]]; then
        have micromamba || return 1
        note "installing lavapipe, a software GPU, from conda-forge into $prefix"
        rm -rf "$prefix"
        micromamba create -q -y -p "$prefix" -c conda-forge mesa-lavapipe libvulkan-loader >&2 </dev/null || return 1
        [[ -f $driver ]] || return 1
        touch "$prefix/installed"
    fi
    # With the system's older libraries first, the driver fails to load.
    export VK_ICD_FILENAMES=$driver VK_DRIVER_FILES=$driver
    export LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# install_debian_lavapipe: installs the system's Vulkan loader and Mesa's drivers.
install_debian_lavapipe() { install_packages mesa-vulkan-drivers libvulkan1; }

# program_path PROFILE: where cargo puts the tilegrad program; PROFILE is debug or release.
program_path() {
    local target
    target=$(cargo metadata --manifest-path "$TILEGRAD_ROOT/Cargo.toml" --format-version 1 --no-deps |
        sed -E 's/.*"target_directory":"([^"]*)".*/\1/')
    echo "$target/$1/tilegrad"
}

# has_gpu_hardware: whether the kernel shows a graphics card, whatever its Vulkan driver's state. /dev/dxg is WSL's.
has_gpu_hardware() {
    local node
    for node in "$TILEGRAD_DEVICES"/{dri/renderD*,nvidia[0-9]*,kfd,dxg}; do [[ -e $node ]] && return; done
    return 1
}

# say_what_to_install: names the packages that give an adapter on each kind of system.
say_what_to_install() {
    note "there is no GPU adapter. Install a Vulkan driver as below, or train with --device cpu"
    cat >&2 <<'PACKAGES'
  Debian, Ubuntu  apt-get install libvulkan1 mesa-vulkan-drivers
  Fedora, RHEL    dnf install vulkan-loader mesa-vulkan-drivers
  Arch            pacman -S vulkan-icd-loader, with vulkan-radeon, vulkan-intel or, for no card, vulkan-swrast
  openSUSE        zypper install libvulkan1, with libvulkan_radeon, libvulkan_intel or, for no card, libvulkan_lvp
  NVIDIA cards    NVIDIA's own driver; in a container, also set NVIDIA_DRIVER_CAPABILITIES=all
  macOS, Windows  nothing: Metal and DirectX 12 come with the system, but a virtual machine may lack them
PACKAGES
}

# ensure_adapter PROGRAM: installs a Vulkan driver if the tilegrad program finds no adapter.
ensure_adapter() {
    "$1" devices &>/dev/null && return
    # conda-forge's lavapipe hides every other driver, so it is only for a machine with no card.
    # It is tried in a subshell, so that a driver that does not work leaves no variables behind.
    if [[ $(uname -s) == Linux ]] && ! has_gpu_hardware && (use_conda_lavapipe && "$1" devices &>/dev/null); then
        note "there is no graphics card, so a software adapter will be used"
        use_conda_lavapipe
        return
    fi
    # These add Mesa's drivers to the system's own, and tilegrad ranks every card above lavapipe.
    if install_debian_lavapipe && "$1" devices &>/dev/null; then
        note "the adapter is $("$1" devices | sed -n '1s/^0: //p')"
        return
    fi
    say_what_to_install
    return 1
}

sha256() { if have sha256sum; then sha256sum; else shasum -a 256; fi | cut -d ' ' -f 1; }

has_fashion_mnist() {
    local sum file
    while read -r sum file; do [[ -f $1/$file ]] || return 1; done <<<"$FASHION_MNIST_SHA256"
}

download_fashion_mnist() {
    local sum file fetch=(curl -fsSL --connect-timeout 20 -o)
    have curl || fetch=(wget -q --timeout 20 --tries 2 -O)
    note "downloading Fashion-MNIST (Zalando Research, MIT licence) from $FASHION_MNIST_URL into $1"
    mkdir -p "$1" || return 1
    while read -r sum file; do
        [[ -f $1/$file ]] && continue
        "${fetch[@]}" "$1/$file.partial" "$FASHION_MNIST_URL/$file" || { rm -f "$1/$file.partial"; return 1; }
        if [[ $(gzip -dc <"$1/$file.partial" 2>/dev/null | sha256) != "$sum" ]]; then
            note "$file does not match its checksum"
            rm -f "$1/$file.partial"
            return 1
        fi
        mv "$1/$file.partial" "$1/$file"
    done <<<"$FASHION_MNIST_SHA256"
}

# fashion_mnist: prints the folder that holds Fashion-MNIST, after installing it if need be.
fashion_mnist() {
    local system=/usr/share/datasets/fashion-mnist cached=$TILEGRAD_CACHE/fashion-mnist
    if has_fashion_mnist "$cached"; then
        echo "$cached"
    elif has_fashion_mnist "$system" || { install_packages dataset-fashion-mnist && has_fashion_mnist "$system"; }; then
        echo "$system"
    else
        download_fashion_mnist "$cached" && echo "$cached"
    fi
}
