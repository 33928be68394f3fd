//! Two instances over HTTP, on Postgres and Redis in containers.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use cachekit::{Cache, KeyCheck};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::de::DeserializeOwned;
use testcontainers::bollard::models::PortBinding;
use testcontainers::core::WaitFor;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, GenericImage, ImageExt};
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};

use crate::products::Product;
use crate::{Settings, connect, http};

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn every_writer_evicts_what_some_reader_caches() {
    KeyCheck::new().assert_ok();
}

#[tokio::test]
async fn a_price_set_on_one_instance_is_served_by_the_other_at_once() -> Result<()> {
    let redis = image("CACHEKIT_TEST_REDIS_IMAGE", "redis:7");
    let postgres = image("CACHEKIT_TEST_POSTGRES_IMAGE", "postgres:17");
    let (Some(redis), Some(postgres)) = (redis, postgres) else {
        let why = "it needs Docker, and `docker compose pull postgres redis`";
        assert!(std::env::var_os("CI").is_none(), "{why}");
        // Unlike `eprintln!`, this is shown for a test that passes.
        writeln!(std::io::stderr(), "\nSKIPPED the test in containers: {why}")?;
        return Ok(());
    };
    let redis = redis.with_wait_for(WaitFor::message_on_stdout("Ready to accept connections"));
    let (_redis, redis_port) = start(redis, 6379).await?;
    let (_postgres, postgres_port) = start(postgres, 5432).await?;
    let settings = Settings {
        database_url: format!("postgres://postgres:secret@127.0.0.1:{postgres_port}/postgres"),
        redis_url: format!("redis://127.0.0.1:{redis_port}"),
        listen: "127.0.0.1:0".parse()?,
        cache_audit: 0.0,
        cache_timeout_ms: 30_000,
    };
    let one = Instance::start(&settings).await?;
    let two = Instance::start(&settings).await?;

    // What one instance has loaded is a hit for the other.
    let product: Product = one.get("/products/42").await?;
    let list: Vec<Product> = one.get("/categories/kitchen/top-ten").await?;
    let recording = two.cache.record();
    assert_eq!(product, two.get("/products/42").await?);
    assert_eq!(list, two.list("/categories/kitchen/top-ten").await?);
    assert_eq!(recording.hits(), ["product:42", "top-ten:kitchen"]);

    let update = one.client.put(format!("{}/products/42/price", one.url));
    let response = update.json(&serde_json::json!({ "cents": 9 })).send();
    let updated: Product = response.await?.error_for_status()?.json().await?;
    assert_eq!((updated.cents, updated.version), (9, product.version + 1));

    assert_eq!(updated, two.get("/products/42").await?);
    assert_eq!(updated, two.list("/products?ids=42,43").await?[0]);
    assert_eq!(updated, two.list("/categories/kitchen/top-ten").await?[0]);
    Ok(())
}

struct Instance {
    url: String,
    cache: Cache,
    client: reqwest::Client,
}

impl Instance {
    async fn start(settings: &Settings) -> Result<Self> {
        // Postgres takes a while to accept connections.
        let deadline = Instant::now() + PATIENCE;
        let products = loop {
            match connect(settings).await {
                Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(100)).await,
                connected => break connected?,
            }
        };
        let listener = TcpListener::bind(settings.listen).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let cache = products.cache.clone();
        let router = http::router(products, PrometheusBuilder::new().build_recorder().handle());
        tokio::spawn(axum::serve(listener, router).into_future());
        let client = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { url, cache, client })
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let response = self.client.get(format!("{}{path}", self.url)).send();
        Ok(response.await?.error_for_status()?.json().await?)
    }

    async fn list(&self, path: &str) -> Result<Vec<Product>> {
        self.get(path).await
    }
}

/// The `name:tag` in `variable`, or else `default`, if Docker has that image.
fn image(variable: &str, default: &str) -> Option<GenericImage> {
    let reference = std::env::var(variable).unwrap_or_else(|_| default.into());
    let mut inspect = Command::new("docker");
    let inspected = inspect.args(["image", "inspect", &reference]).output();
    let (name, tag) = match reference.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, tag),
        _ => (&*reference, "latest"),
    };
    let is_there = inspected.is_ok_and(|output| output.status.success());
    is_there.then(|| GenericImage::new(name, tag))
}

/// Starts a container whose `port` is open to this machine alone, and says on which port.
async fn start(image: GenericImage, port: u16) -> Result<(ContainerAsync<GenericImage>, u16)> {
    let request = image
        .with_exposed_port(port.into())
        .with_env_var("POSTGRES_PASSWORD", "secret")
        .with_host_config_modifier(move |host| {
            let loopback = vec![PortBinding {
                host_ip: Some("127.0.0.1".into()),
                host_port: None,
            }];
            host.port_bindings = Some([(format!("{port}/tcp"), Some(loopback))].into());
            host.publish_all_ports = Some(false);
        });
    let container = request.start().await?;
    let port = container.get_host_port_ipv4(port).await?;
    Ok((container, port))
}
