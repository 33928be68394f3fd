#!/usr/bin/env bash
# Builds the product service's Dockerfile from the last commit, and starts the image. It asks no
# image registry: the base images are made from Debian's packages and this machine's Rust.
# It needs root, Docker and debootstrap, and takes some minutes, so CI does not run it.
set -euo pipefail
cd "$(dirname "$0")/../../.."

checkout=$PWD
run_image=cachekit-test-debian:local
build_image=cachekit-test-rust:local
image=cachekit-test-product-service:local
scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT

make_base_images() {
    local root=$scratch/root
    debootstrap --variant=minbase bookworm "$root"
    tar -C "$root" -c . | docker import - "$run_image"

    chroot "$root" apt-get install -qq --no-install-recommends ca-certificates gcc libc6-dev
    mkdir "$root/opt/rust"
    cp -R "$(rustc --print sysroot)"/{bin,lib} "$root/opt/rust"
    # Docker's daemon runs the build, so `nice` before this script would not reach it.
    printf '#!/bin/sh\nPATH=/opt/rust/bin:$PATH exec nice cargo "$@"\n' >"$root/usr/local/bin/cargo"
    chmod +x "$root/usr/local/bin/cargo"
    tar -C "$root" -c . | docker import - "$build_image"
}

docker image inspect "$run_image" "$build_image" >/dev/null 2>&1 || make_base_images

# As the template's README says.
cp -R examples/product-service "$scratch/shop"
cp Cargo.lock "$scratch/shop"
cd "$scratch/shop"
sed -i "s|path = \"../../[a-z-]*\"|git = \"file://$checkout\"|" Cargo.toml
mkdir .cargo && cargo vendor >.cargo/config.toml

docker build --network none --tag "$image" --build-arg PROFILE=dev \
    --build-arg BUILD_IMAGE="$build_image" --build-arg RUN_IMAGE="$run_image" .
docker run --rm --network none "$image" product-service --help
