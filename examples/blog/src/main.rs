//! Serves the blog on Postgres and Redis. Run as many instances as you like.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use blog::Blog;
use cachekit::Cache;
use cachekit_redis::RedisBackend;
use clap::Parser;
use sqlx::PgPool;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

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
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
    let logs = tracing_subscriber::fmt().json();
    logs.with_env_filter(filter).init();

    let backend = RedisBackend::open(&settings.redis_url).context("REDIS_URL is not valid")?;
    let cache = Cache::builder(backend).namespace("blog").build();
    let pool = PgPool::connect(&settings.database_url).await;
    let pool = pool.context("cannot connect to DATABASE_URL")?;
    blog::MIGRATIONS.run(&pool).await?;
    let blog = Blog { cache, pool };

    let listener = TcpListener::bind(settings.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", settings.listen))?;
    let mut terminate = signal(SignalKind::terminate())?;
    tracing::info!(address = %listener.local_addr()?, "listening");
    axum::serve(listener, blog::router(blog.clone()))
        .with_graceful_shutdown(async move {
            tokio::select! {
                _ = tokio::signal::ctrl_c() => {}
                _ = terminate.recv() => {}
            }
        })
        .await?;

    // Requests have ended. Their evictions must land before the process does.
    blog.cache.shutdown().await;
    Ok(())
}
