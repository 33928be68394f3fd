//! A seeded load on instances of the product service, which counts stale responses.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use futures_util::future::join_all;
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::json;

use super::service::{Service, answer};

const CLIENTS: u64 = 16;
const REQUESTS_EACH: usize = 200;
/// Of the sample products, these are in the category `kitchen`.
const HOT: [usize; 6] = [3, 6, 9, 12, 15, 18];

#[derive(Debug, Deserialize)]
pub struct Product {
    pub id: usize,
    pub cents: i64,
    pub version: i64,
}

pub fn set_price(service: &Service, id: usize, cents: i64) -> RequestBuilder {
    let request = service.request(Method::PUT, &format!("/products/{id}/price"));
    request.json(&json!({ "cents": cents }))
}

/// Returns how many responses held a product older than a write that had been answered before
/// their request was sent. One request in ten is a write.
pub async fn stale_responses(instances: &[Service]) -> usize {
    let answered: [AtomicI64; HOT[HOT.len() - 1] + 1] = Default::default();
    let clients = (0..CLIENTS).map(|seed| client(seed, instances, &answered));
    join_all(clients).await.into_iter().sum()
}

async fn client(seed: u64, instances: &[Service], answered: &[AtomicI64]) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut stale = 0;
    for _ in 0..REQUESTS_EACH {
        let instance = random.choice(instances).unwrap();
        let [id, other] = [(); 2].map(|()| random.choice(HOT).unwrap());
        let floors: Vec<_> = answered.iter().map(|v| v.load(SeqCst)).collect();
        let (products, wanted): (Vec<Product>, &[usize]) = match random.u8(..10) {
            0 => {
                // Below every sample price, so that the hot products stay in the top ten.
                let written: Product = answer(set_price(instance, id, random.i64(0..1000))).await;
                answered[id].fetch_max(written.version, SeqCst);
                continue;
            }
            1 | 2 => (instance.get("/categories/kitchen/top-ten").await, &HOT),
            3 | 4 => {
                let path = format!("/products?ids={id},{other}");
                (instance.get(&path).await, &[id, other])
            }
            _ => (vec![instance.get(&format!("/products/{id}")).await], &[id]),
        };
        let is_old = |&id: &usize| {
            let product = products.iter().find(|product| product.id == id);
            product.expect("every product asked for").version < floors[id]
        };
        stale += usize::from(wanted.iter().any(is_old));
    }
    stale
}
