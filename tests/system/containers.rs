//! A price update across two instances, on Redis and Postgres in containers: a test to copy into
//! a project that uses cachekit.

use std::collections::HashMap;
use std::process::Command;

use anyhow::Result;
use cachekit::{Cache, Tx, cache_config, cached, evicts};
use cachekit_redis::RedisBackend;
use cachekit_tests::{eventually, eventually_some, skip};
use serde::{Deserialize, Serialize};
use sqlx::{PgPool, Postgres};
use testcontainers::bollard::models::PortBinding;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, GenericImage, ImageExt};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
struct Product {
    cents: i64,
    version: i64,
}

struct Products {
    cache: Cache,
    pool: PgPool,
}

#[cache_config(cache = self.cache, key = "product:{id}", ttl = "10m")]
impl Products {
    #[cached(version = |p| p.version)]
    async fn find(&self, id: i64) -> sqlx::Result<Option<Product>> {
        let select = "SELECT cents, version FROM products WHERE id = $1";
        sqlx::query_as(select)
            .bind(id)
            .fetch_optional(&self.pool)
            .await
    }

    #[evicts(after_commit, double_delete = "500ms", version = |p| p.version)]
    async fn set_price(&self, tx: &mut Tx<Postgres>, id: i64, cents: i64) -> sqlx::Result<Product> {
        let update = "UPDATE products SET cents = $2, version = version + 1 WHERE id = $1
                      RETURNING cents, version";
        sqlx::query_as(update)
            .bind(id)
            .bind(cents)
            .fetch_one(&mut **tx)
            .await
    }
}

impl Products {
    async fn connect(redis_url: &str, pool: PgPool) -> Result<Self> {
        let cache = Cache::builder(RedisBackend::open(redis_url)?)
            .namespace("shop")
            .build();
        eventually("Redis is ready", || async { cache.ping().await.is_ok() }).await;
        Ok(Self { cache, pool })
    }

    async fn price(&self, id: i64) -> Result<Option<i64>> {
        Ok(self.find(id).await?.map(|product| product.cents))
    }
}

#[tokio::test]
async fn a_new_price_reaches_every_instance_at_its_commit_and_never_before() -> Result<()> {
    let (Some(redis), Some(postgres)) = (
        image("CACHEKIT_TEST_REDIS_IMAGE", "redis:7"),
        image("CACHEKIT_TEST_POSTGRES_IMAGE", "postgres:17"),
    ) else {
        skip("Docker or an image is missing: `tests/run` provides the images");
        return Ok(());
    };
    let (_redis, redis_port) = start(redis, 6379).await?;
    let (_postgres, postgres_port) = start(postgres, 5432).await?;
    let redis_url = format!("redis://127.0.0.1:{redis_port}");
    let database_url = format!("postgres://postgres:secret@127.0.0.1:{postgres_port}/postgres");
    let connect = || async { PgPool::connect(&database_url).await.ok() };
    let pool = eventually_some("Postgres is ready", connect).await;
    let schema = "CREATE TABLE products (id bigint PRIMARY KEY, cents bigint, version bigint);
                  INSERT INTO products VALUES (42, 1000, 1)";
    sqlx::raw_sql(schema).execute(&pool).await?;
    let shop = Products::connect(&redis_url, pool.clone()).await?;
    let admin = Products::connect(&redis_url, pool.clone()).await?;

    // One instance's load is the other's hit.
    assert_eq!(shop.price(42).await?, Some(1000));
    eventually("the other instance has a hit", || async {
        assert_eq!(admin.price(42).await.unwrap(), Some(1000));
        admin.cache.stats().templates["product:{id}"].hits > 0
    })
    .await;

    let mut tx = Tx::begin(&pool).await?;
    admin.set_price(&mut tx, 42, 1).await?;
    tx.rollback().await?;
    assert_eq!(shop.price(42).await?, Some(1000));

    let mut tx = Tx::begin(&pool).await?;
    admin.set_price(&mut tx, 42, 900).await?;
    assert_eq!(shop.price(42).await?, Some(1000));
    tx.commit().await?;
    assert_eq!(shop.price(42).await?, Some(900));

    admin.cache.shutdown().await;
    Ok(())
}

/// The image that `variable` names, or else `default`, if Docker has it.
fn image(variable: &str, default: &str) -> Option<GenericImage> {
    let image = std::env::var(variable).unwrap_or_else(|_| default.into());
    let found = Command::new("docker")
        .args(["image", "inspect", &image])
        .output()
        .ok()?;
    let tagged = image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (name, tag) = tagged.unwrap_or((&image, "latest"));
    found.status.success().then(|| GenericImage::new(name, tag))
}

/// Returns the container, and the port of 127.0.0.1 that leads to its `port`.
async fn start(image: GenericImage, port: u16) -> Result<(ContainerAsync<GenericImage>, u16)> {
    let container = image
        .with_exposed_port(port.into())
        .with_env_var("POSTGRES_PASSWORD", "secret")
        // By default the port would be open to the whole network.
        .with_host_config_modifier(move |host| {
            let loopback = PortBinding {
                host_ip: Some("127.0.0.1".into()),
                host_port: None,
            };
            host.publish_all_ports = Some(false);
            host.port_bindings = Some(HashMap::from([(
                format!("{port}/tcp"),
                Some(vec![loopback]),
            )]));
        })
        .start()
        .await?;
    let published = container.get_host_port_ipv4(port).await?;
    Ok((container, published))
}
