//! Stock levels that stay fresh through a crash (the outbox) and a second writer (CDC).

mod http;
mod inventory;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use cachekit::Cache;
use cachekit::outbox::{self, Relay};
use cachekit_cdc::Cdc;
use cachekit_redis::RedisBackend;
use clap::Parser;
use metrics_exporter_prometheus::PrometheusBuilder;
use sqlx::PgPool;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing_subscriber::EnvFilter;

use inventory::Inventory;

#[derive(Parser)]
struct Settings {
    /// Where Postgres is. It needs wal_level=logical
    #[arg(long, env, hide_env_values = true)]
    database_url: String,
    /// Where Redis is
    #[arg(long, env, hide_env_values = true)]
    redis_url: String,
    /// The address to serve HTTP on
    #[arg(long, env, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
    let logs = tracing_subscriber::fmt().json();
    logs.with_env_filter(filter).init();

    let backend = RedisBackend::open(&settings.redis_url).context("REDIS_URL is not valid")?;
    let cache = Cache::builder(backend).namespace("inventory").build();
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    cache.publish_metrics_every(Duration::from_secs(1));

    let pool = PgPool::connect(&settings.database_url).await;
    let pool = pool.context("cannot connect to DATABASE_URL")?;
    sqlx::migrate!().run(&pool).await?;
    outbox::migrate(&pool).await?;

    // Every instance runs both. Relays work side by side; of the CDC copies, one follows.
    let relay = Relay::new(cache.clone(), pool.clone());
    let tables = include_str!("../cdc.toml").parse()?;
    let cdc = Cdc::new(cache.clone(), &settings.database_url, tables)?;

    let listener = TcpListener::bind(settings.listen)
        .await
        .with_context(|| format!("cannot listen on {}", settings.listen))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tracing::info!(address = %listener.local_addr()?, "listening");
    let inventory = Inventory {
        cache: cache.clone(),
        pool,
    };
    let server = axum::serve(listener, http::router(inventory, prometheus));
    let server = server.with_graceful_shutdown(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });

    // The followers stop after the server. If one fails, the service ends rather than go stale.
    let (serving, _) = watch::channel(true);
    let served = || async {
        let _ = serving.subscribe().wait_for(|serving| !serving).await;
    };
    let ended = tokio::try_join!(
        async {
            server.await?;
            serving.send_replace(false);
            Ok(())
        },
        async { relay.run(served()).await.context("the relay failed") },
        async { cdc.run(served()).await.context("CDC cannot start") },
    );
    cache.shutdown().await;
    ended.map(drop)
}
