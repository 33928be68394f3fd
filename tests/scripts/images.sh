# Finds, pulls or builds the images of the testcontainers test. Sourced by tests/run.

provide_images() {
    docker info >/dev/null 2>&1 || return 0
    provide_image CACHEKIT_TEST_REDIS_IMAGE redis:7 redis
    provide_image CACHEKIT_TEST_POSTGRES_IMAGE postgres:17 postgres
}

# Exports VARIABLE as the name of an image that Docker has, if there is a way to get one.
provide_image() {
    local variable=$1 official=$2 server=$3
    local built=cachekit-test-$server:local
    if [[ -n ${!variable-} ]]; then
        has_image "${!variable}" || pull_image "${!variable}" || true
    elif has_image "$official"; then
        export "$variable=$official"
    elif has_image "$built"; then
        export "$variable=$built"
    elif pull_image "$official"; then
        export "$variable=$official"
    elif [[ -e /etc/debian_version ]]; then
        echo "Building $built from the system's packages"
        build_image "$server" "$built"
        export "$variable=$built"
    fi
}

has_image() {
    docker image inspect "$1" >/dev/null 2>&1
}

pull_image() {
    [[ ${CACHEKIT_TEST_PULL-} != no ]] && docker pull --quiet "$1"
}

build_image() (
    root=$(mktemp -d)
    trap 'rm -rf "$root"' EXIT
    mkdir -m 1777 "$root/tmp"
    mkdir "$root/etc"
    echo 'server:x:999:999::/tmp:/bin/sh' >"$root/etc/passwd"
    add_programs /bin/sh
    "add_$1"
    chmod -R a+rX "$root"
    chmod a+x "$root/start"
    tar -C "$root" -c . | docker import --change 'USER 999' --change 'CMD ["/start"]' - "$2"
)

# Copies programs into the image, with the libraries that they load.
add_programs() {
    { printf '%s\n' "$@" && ldd "$@" | grep -o '/[^ ]* (' | cut -d' ' -f1; } | sort -u |
        xargs cp --dereference --parents --target-directory "$root"
}

add_redis() {
    local server
    server=$(find_program redis-server)
    add_programs "$server"
    cat >"$root/start" <<END
#!/bin/sh
exec $server --protected-mode no --dir /tmp
END
}

# Like the official image, it has a user `postgres` whose password is POSTGRES_PASSWORD.
add_postgres() {
    local home
    home=$(dirname "$(dirname "$(realpath "$(find_program initdb)")")")
    add_programs "$home"/bin/{initdb,postgres} "$home"/lib/{plpgsql,dict_snowball}.so
    cp --recursive --parents /usr/share/postgresql /usr/share/zoneinfo "$root"
    cat >"$root/start" <<END
#!/bin/sh -e
echo "\$POSTGRES_PASSWORD" >/tmp/password
$home/bin/initdb --no-sync --username postgres --pwfile /tmp/password --encoding UTF8 /tmp/data
echo 'host all all all scram-sha-256' >/tmp/data/pg_hba.conf
exec $home/bin/postgres -D /tmp/data -c 'listen_addresses=*' -c unix_socket_directories=
END
}
