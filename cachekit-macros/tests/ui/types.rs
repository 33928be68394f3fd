#![allow(unused)]

use std::collections::{HashMap, HashSet};

use cachekit::{cached, evicts, puts};

struct Request {
    id: i64,
}

#[cached(key = "p:{id}")]
async fn case_0(id: i64, locale: &str) -> u32 { //~
    todo!()
}

#[cached(key = "p:{req.id}")]
async fn case_1(req: &Request) -> u32 { //~
    todo!()
}

#[cached(key = "p:{req}")] //~
async fn case_2(req: &Request) -> u32 {
    todo!()
}

#[cached]
async fn case_3(req: &Request) -> u32 { //~
    todo!()
}

#[cached(key = "p:{ids}")]
async fn case_4(ids: &HashSet<i64>) -> u32 { //~
    todo!()
}

#[cached(key = "p:{id}", ttl = "1m", version = |r| r.id)]
async fn case_5(id: i64) -> Option<Request> { //~
    todo!()
}

#[puts(key = "p:{id}", ttl = "1m")]
async fn case_6(id: i64) -> Request { //~
    todo!()
}

#[cached(for id in ids, key = "p:{id}", ttl = "1m")]
async fn case_7(ids: Vec<i64>) -> HashMap<i64, Request> { //~
    todo!()
}

#[cached(key = "p:{id}", stale_if_error = "1h")] //~
async fn case_8(id: i64) -> u32 {
    todo!()
}

#[cached(for id in ids, key = "p:{id}")] //~
async fn case_9(ids: HashSet<i64>) -> HashMap<i64, u32> {
    todo!()
}

#[cached(for id in ids, key = "p:{id}")]
async fn case_10(ids: Vec<i64>) -> Vec<u32> { //~
    todo!()
}

#[cached(key = format!("p:{}", id))] //~
async fn case_11(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", cache = id)] //~
async fn case_12(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", version = |name| name.clone())] //~
async fn case_13(id: i64) -> String {
    todo!()
}

#[cached(key = "p:{id}")]
async fn case_14(id: i64) -> u32 {
    "a mistake in the body" //~
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct NotComparable;

#[cached(key = "p:{id}")]
async fn case_15(id: i64) -> Option<NotComparable> { //~
    todo!()
}

fn main() {}
