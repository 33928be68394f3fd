//! The log's own connection takes the same logins and TLS settings as sqlx.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};

use cachekit_tests::{Certificates, Database, MySql, Postgres};
use nix::unistd::{User, geteuid};

use crate::shop::Shop;

const ACCESS_RULES: &str = "
    host all postgres 127.0.0.1/32 trust
    hostnossl all old 127.0.0.1/32 md5
    hostssl all modern 127.0.0.1/32 scram-sha-256
    hostssl all client 127.0.0.1/32 cert
    local all modern password";

async fn follows_at(shop: &mut Shop, url: String) {
    let owner = std::mem::replace(&mut shop.database, Database::at(url));
    let cdc = shop.follow().await;
    shop.database = owner;
    shop.evicts_precisely(1).await;
    cdc.stop().await;
}

async fn is_refused_at(shop: &mut Shop, url: &str, words: &str) {
    shop.database = Database::at(url);
    let mut cdc = shop.start();
    let refusal = cdc.error().await.to_string();
    assert!(refusal.contains(words), "{refusal}");
    assert!(!refusal.contains("secret") && !cdc.log().contains("secret"));
}

#[tokio::test]
async fn postgres_is_followed_under_each_kind_of_login() {
    let (certificates, strangers) = (Certificates::generate(), Certificates::generate());
    // Postgres reads these as its own user, and wants the key to be private.
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    fs::write(path("hba"), ACCESS_RULES).unwrap();
    for name in ["ca.crt", "server.crt", "server.key"] {
        fs::copy(certificates.path(name), path(name)).unwrap();
    }
    fs::set_permissions(path("server.key"), fs::Permissions::from_mode(0o600)).unwrap();
    if geteuid().is_root() {
        let nobody = User::from_name("nobody").unwrap().unwrap().uid.as_raw();
        for name in ["", "hba", "ca.crt", "server.crt", "server.key"] {
            chown(path(name), Some(nobody), None).unwrap();
        }
    }
    let home = directory.path().display();
    let server = Postgres::start_with(&[
        "ssl=on",
        &format!("hba_file={home}/hba"),
        &format!("ssl_ca_file={home}/ca.crt"),
        &format!("ssl_cert_file={home}/server.crt"),
        &format!("ssl_key_file={home}/server.key"),
        &format!("unix_socket_directories={home}"),
    ])
    .await;
    let mut shop = Shop::with_products(Database::at(server.url())).await;
    shop.write(
        "SET password_encryption = 'scram-sha-256'; CREATE USER modern SUPERUSER PASSWORD 'se@cr/ét';
         SET password_encryption = 'md5'; CREATE USER old SUPERUSER PASSWORD 'secret';
         CREATE USER client SUPERUSER",
    )
    .await;

    let database = shop.database.clone();
    let url = |login, settings: &str| format!("{}?{settings}", database.for_login(login).url);
    let file = |name| certificates.path(name).display().to_string();
    let trusting = format!("sslmode=verify-full&sslrootcert={}", file("ca.crt"));
    let identity = format!(
        "sslcert={}&sslkey={}",
        file("client.crt"),
        file("client.key")
    );
    let modern = "modern:se%40cr%2F%C3%A9t";
    for url in [
        url("old:secret", "sslmode=disable"),
        url(modern, ""),
        url(modern, &trusting),
        url(modern, &format!("host={home}")),
        url("client", &format!("{trusting}&{identity}")),
    ] {
        follows_at(&mut shop, url).await;
    }

    is_refused_at(
        &mut shop,
        &url("modern:secret", ""),
        "password authentication failed",
    )
    .await;
    let stranger = format!(
        "sslmode=verify-ca&sslrootcert={}",
        strangers.path("ca.crt").display()
    );
    is_refused_at(&mut shop, &url(modern, &stranger), "certificate").await;
}

#[tokio::test]
async fn mariadb_is_followed_over_tls() {
    let (certificates, strangers) = (Certificates::generate(), Certificates::generate());
    let file = |name| certificates.path(name).display().to_string();
    let server = MySql::start_with(&[
        &format!("--ssl-cert={}", file("server.crt")),
        &format!("--ssl-key={}", file("server.key")),
    ])
    .await;
    let mut shop = Shop::with_products(Database::at(server.url())).await;
    shop.write(
        "CREATE USER guarded IDENTIFIED BY 'secret' REQUIRE SSL; GRANT ALL ON *.* TO guarded",
    )
    .await;

    let url = shop.database.for_login("guarded:secret").url;
    let trusting = |authority: &Certificates| {
        format!(
            "{url}?ssl-mode=VERIFY_IDENTITY&ssl-ca={}",
            authority.path("ca.crt").display()
        )
    };
    follows_at(&mut shop, url.clone()).await;
    follows_at(&mut shop, trusting(&certificates)).await;
    is_refused_at(&mut shop, &trusting(&strangers), "certificate").await;
}
