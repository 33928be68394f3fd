#![allow(unused)]

use cachekit::{cached, evicts, puts};

#[cached(key = "p:{id}", tll = "1m")] //~
async fn case_0(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", condition = id > 0)] //~
async fn case_1(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", sync_writes)] //~
async fn case_2(id: i64) -> u32 {
    todo!()
}

#[cached("p:{id}")] //~
async fn case_3(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", double_delete = "1s")] //~
async fn case_4(id: i64) -> u32 {
    todo!()
}

#[evicts(key = "p:{id}", ttl = "1s")] //~
async fn case_5(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", key = "q:{id}")] //~
async fn case_6(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", ttl)] //~
async fn case_7(id: i64) -> u32 {
    todo!()
}

#[evicts(key = "p:{id}", after_commit = false)] //~
async fn case_8(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", skip = id)] //~
async fn case_9(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", ttl = "10")] //~
async fn case_10(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", ttl = 60)] //~
async fn case_11(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", ttl = "10min")] //~
async fn case_12(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", ttl = 1.5)] //~
async fn case_13(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", ttl = "0s")] //~
async fn case_14(id: i64) -> u32 {
    todo!()
}

#[evicts(key = "p:{id}", double_delete = "0ms")] //~
async fn case_15(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", lease = |_| todo!())] //~
async fn case_16(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", ttl = "5m", refresh_after = "5m")] //~
async fn case_17(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", refresh_after = "1h")] //~
async fn case_18(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", version = 2)] //~
async fn case_19(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", version = VERSION)] //~
async fn case_20(id: i64) -> u32 {
    todo!()
}

#[evicts(key = "p:{id}", version = |_| 2)] //~
async fn case_21(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", version = id)] //~
async fn case_22(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", when = |id| id > 0)] //~
async fn case_23(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", unless = id > 0)] //~
async fn case_24(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", cache = "products")] //~
async fn case_25(id: i64) -> u32 {
    todo!()
}

#[evicts(key = "p:{id}", tx = id, autocommit)] //~
async fn case_26(id: i64) -> u32 {
    todo!()
}

#[evicts(tags = "products")] //~
async fn case_27(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id}", skip(idd))] //~
async fn case_28(id: i64) -> u32 {
    todo!()
}

#[evicts] //~
async fn case_29(id: i64) -> u32 {
    todo!()
}

#[puts(key = "p:{id}", tx = id)] //~
async fn case_30(id: i64) -> u32 {
    todo!()
}

#[puts(key = "p:{id}", durable)] //~
async fn case_31(id: i64) -> u32 {
    todo!()
}

fn main() {}
