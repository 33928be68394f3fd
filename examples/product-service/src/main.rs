//! A product service on axum, Postgres and Redis. Run as many instances as you like.

mod http;
mod products;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use cachekit::Cache;
use cachekit_redis::RedisBackend;
use clap::Parser;
use metrics_exporter_prometheus::PrometheusBuilder;
use sqlx::PgPool;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use products::Products;

#[derive(Parser)]
struct Settings {
    /// Where Postgres is
    #[arg(long, env, hide_env_values = true)]
    database_url: String,
    /// Where Redis is
    #[arg(long, env, hide_env_values = true)]
    redis_url: String,
    /// The address to serve HTTP on
    #[arg(long, env, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// The share of hits to compare with the database, from 0 to 1
    #[arg(long, env, default_value_t = 0.001)]
    cache_audit: f64,
    /// How long Redis may take before calls go around it
    #[arg(long, env, default_value_t = 500)]
    cache_timeout_ms: u64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
    let logs = tracing_subscriber::fmt().json().with_span_list(false);
    logs.with_env_filter(filter).init();
    let prometheus = PrometheusBuilder::new().install_recorder()?;

    let products = connect(&settings).await?;
    let listener = TcpListener::bind(settings.listen)
        .await
        .with_context(|| format!("cannot listen on {}", settings.listen))?;
    let stop = stop_signal()?;
    tracing::info!(address = %listener.local_addr()?, "listening");
    axum::serve(listener, http::router(products.clone(), prometheus))
        .with_graceful_shutdown(stop)
        .await?;

    // Requests have ended. Their evictions must land before the process does.
    products.cache.shutdown().await;
    products.pool.close().await;
    tracing::info!("stopped");
    Ok(())
}

/// Needs Postgres, but not Redis: while that is down, calls go around it.
async fn connect(settings: &Settings) -> Result<Products> {
    let backend = RedisBackend::open(&settings.redis_url).context("REDIS_URL is not valid")?;
    let cache = Cache::builder(backend)
        .namespace("shop")
        .timeout(Duration::from_millis(settings.cache_timeout_ms))
        .audit(settings.cache_audit)
        .build();
    let pool = PgPool::connect(&settings.database_url).await;
    let pool = pool.context("cannot connect to DATABASE_URL")?;
    sqlx::migrate!().run(&pool).await?;
    Ok(Products { cache, pool })
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        tracing::info!("stopping once the requests under way have ended");
    })
}
