use std::sync::atomic::{AtomicU32, Ordering};

use cachekit::{Cache, cached, evicts};
use cachekit_redis::RedisBackend;

static PRICE: AtomicU32 = AtomicU32::new(1000);

#[cached(key = "price:{id}")]
async fn price(id: u64) -> u32 {
    println!("load {id}");
    PRICE.load(Ordering::SeqCst)
}

#[evicts(key = "price:{id}")]
async fn set_price(id: u64, cents: u32) {
    PRICE.store(cents, Ordering::SeqCst);
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let backend = RedisBackend::open(&std::env::var("REDIS_URL")?)?;
    let timeout = std::time::Duration::from_secs(60);
    Cache::builder(backend).timeout(timeout).build().install();
    println!("{}", price(42).await);
    println!("{}", price(42).await);
    set_price(42, 900).await;
    println!("{}", price(42).await);
    Ok(())
}
